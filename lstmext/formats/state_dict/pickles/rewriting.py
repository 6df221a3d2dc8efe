"""Rewrites a pickle, without running it, so that PyTorch's weights_only loader can read it.

That loader refuses a whole file for one unknown name, and has only the commonest opcodes of protocol 2. So each name
that is not part of a plain tensor becomes a stand-in, and what the pickle does to it becomes a record on the stand-in.
Safety does not rest on this: whatever comes out, the loader still calls nothing but what it allows.
"""

import io
import pickle
import pickletools
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lstmext.errors import ModelError
from lstmext.formats.state_dict.pickles import stand_ins

_NEEDED = re.compile(
    r"collections\.OrderedDict|_codecs\.encode|torch\.Size|torch\.storage\.UntypedStorage"
    r"|torch\._utils\._rebuild_(?:tensor(?:_v[23])?|qtensor)"
    r"|torch\.(?:cuda\.)?(?:Double|Float|Half|BFloat16|Long|Int|Short|Char|Byte|Bool|Complex(?:Double|Float)"
    r"|QInt(?:8|32)|QUInt(?:8|4x2|2x4))Storage"
)
_TEXTS = {"SHORT_BINSTRING", "BINSTRING", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_BYTES = {"SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"}
_CHANGES = {  # Each opcode has one that gathers its operands, and a place where a stand-in keeps them.
    "BUILD": (b"", "state"),
    "SETITEM": (pickle.TUPLE2, "entries"),
    "SETITEMS": (pickle.TUPLE, "entries"),
    "APPEND": (pickle.TUPLE1, "elements"),
    "APPENDS": (pickle.TUPLE, "elements"),
    "ADDITEMS": (pickle.TUPLE, "elements"),
}
_CALLS = {"REDUCE": pickle.TUPLE2, "NEWOBJ": pickle.TUPLE2, "NEWOBJ_EX": pickle.TUPLE3}
_KEPT = re.compile(r"MARK|STOP|NONE|NEW(?:TRUE|FALSE)|BIN(?:INT[12]?|FLOAT|PERSID)|LONG1|TUPLE[123]?|EMPTY_[DLT].*")


class _Value(NamedTuple):
    """What is known of a value on the pickle's stack."""

    start: int  # The opcodes that make it start at this place.
    stands_in: bool = False
    text: str | None = None  # A string has this, and so has a tuple that begins with one.


def rewrite(stream: io.BytesIO) -> bytes:
    """Rewrite the next pickle in the stream."""
    rewriter, start = _Rewriter(), stream.tell()
    try:
        with stream.getbuffer() as data:
            for opcode, argument, _ in pickletools.genops(stream):
                rewriter.add(opcode, argument, bytes(data[start : (start := stream.tell())]))
    except ModelError:
        raise
    except (ValueError, LookupError) as cause:
        problem = "is damaged" if stream.read(1) else "is cut short"
        raise ModelError(f"the file {problem}: its pickle can't be read from byte {start:,} on") from cause
    return rewriter.result()


class _Rewriter:
    def __init__(self) -> None:
        self._code: list[bytes] = []
        self._callers: dict[int, list[bytes]] = {}  # These go before a place in the code, the innermost first.
        self._stack: list[_Value] = []
        self._marks: list[int] = []  # These are places in the stack.
        self._memo: dict[int, _Value] = {}

    def result(self) -> bytes:
        for place, callers in self._callers.items():
            self._code[place] = b"".join([*reversed(callers), self._code[place]])
        return b"".join([pickle.PROTO, b"\x02", *self._code])

    def add(self, opcode: pickletools.OpcodeInfo, argument: Any, spelling: bytes) -> None:
        name, place = opcode.name, len(self._code)
        if name in ("PROTO", "FRAME"):
            return
        if name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[index := len(self._memo) if argument is None else argument] = self._stack[-1]
            code = pickle.LONG_BINPUT + struct.pack("<I", index)
        elif name in ("BINGET", "LONG_BINGET"):
            self._stack.append(self._memo[argument]._replace(start=place))
            code = spelling
        else:
            operands = self._take(opcode)
            code, value = self._translate(name, argument, spelling, operands)
            self._marks += [len(self._stack)] * (name == "MARK")
            self._stack.append(value._replace(start=operands[0].start if operands else place))
        self._code.append(code)

    def _take(self, opcode: pickletools.OpcodeInfo) -> list[_Value]:
        """Pop an opcode's operands, its mark among them. POP counts as giving back the value under the one it drops."""
        before = opcode.stack_before
        if pickletools.markobject in before:
            bottom = self._marks.pop() - before.index(pickletools.markobject)
        else:
            bottom = len(self._stack) - len(before) - (opcode.name == "POP")
        if bottom <= (self._marks[-1] if self._marks else -1):
            raise IndexError(f"{opcode.name} lacks operands")
        operands, self._stack[bottom:] = self._stack[bottom:], []
        return operands

    def _translate(self, name: str, argument: Any, spelling: bytes, operands: list[_Value]) -> tuple[bytes, _Value]:
        plain, stand_in = _Value(0), _Value(0, stands_in=True)
        subject = operands[0] if operands else plain
        if name in _TEXTS:  # Python 2's strings come as Latin-1, which keeps the bytes of an array.
            return _text(argument), _Value(0, text=argument)
        if name in _BYTES:
            latin = _text(argument.decode("latin1")) + _text("latin1")
            return _global("_codecs.encode") + latin + pickle.TUPLE2 + pickle.REDUCE, plain
        if name in ("GLOBAL", "EMPTY_SET"):
            return _named(argument.replace(" ", ".") if argument else "builtins.set")
        if name == "STACK_GLOBAL":
            code, value = _named(f"{operands[0].text}.{operands[1].text}")
            return code + pickle.TUPLE3 + self._call(stand_ins.last, subject), value
        if name in _CHANGES and subject.stands_in:
            gather, kind = _CHANGES[name]
            return gather + _text(kind) + pickle.TUPLE2 + pickle.BUILD, subject
        if name in _CALLS and subject.stands_in:
            return _CALLS[name] + self._call(stand_ins.called, subject), stand_in
        if name == "OBJ":  # This makes an object of one of Python 2's old classes.
            return pickle.TUPLE + self._call(stand_ins.made, subject), stand_in
        if name == "POP":
            return pickle.TUPLE2 + self._call(stand_ins.first, subject), subject
        if name == "BINPERSID" and subject.text == "module":
            return self._call(stand_ins.container, subject), stand_in
        if name in ("TUPLE", "FROZENSET"):
            return pickle.TUPLE, _Value(0, text=operands[1].text if operands[1:] else None)
        if name in _CHANGES or name in _CALLS or _KEPT.fullmatch(name):
            return spelling, plain
        raise ModelError(f"the file is damaged, or its pickle needs the opcode {name}, which is not supported")

    def _call(self, function: Callable[..., Any], arguments: _Value) -> bytes:
        """Call a function with the tuple on top of the stack. It has to lie beneath, so it goes in further back."""
        self._callers.setdefault(arguments.start, []).append(_ours(function))
        return pickle.REDUCE


def _named(name: str) -> tuple[bytes, _Value]:
    is_constant = name.startswith("torch.") and isinstance(vars(torch).get(name[6:]), torch.dtype | torch.qscheme)
    if is_constant or _NEEDED.fullmatch(name):
        return _global(name.replace(".cuda.", ".")), _Value(0)
    return _ours(stand_ins.Object) + _text(name) + pickle.TUPLE1 + pickle.REDUCE, _Value(0, stands_in=True)


def _ours(function: Callable[..., Any]) -> bytes:
    return _global(f"{function.__module__}.{function.__qualname__}")


def _global(name: str) -> bytes:
    module, _, member = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{member}\n".encode()


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
