"""The parts of a mapping of named tensors: which tensors each has, what kind of layer it is, and its stages."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lstmext.errors import ModelError
from lstmext.formats.common import arm, selection
from lstmext.formats.common.named_tensors import Setting, Tensors, holds_floats, shape_of, type_name
from lstmext.formats.common.selection import Word
from lstmext.formats.state_dict import names
from lstmext.ir.stages import Dense, Recurrent, Stage

ROOT = "."  # This names the part whose keys have no prefix.
NORMS = ("BatchNorm", "LayerNorm")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# The keys of the settings that only a whole module records.
WEIGHTLESS = "(weightless)"
SEQUENTIALS = "(sequentials)"  # So many of the modules straight around it are an nn.Sequential.
IS_DENSE = "(dense)"  # This says that a matrix without a bias is no embedding.

PartTensors = dict[str, Any]  # Tensors go by their last dotted name, and a lone one by "".


class Weightless(NamedTuple):
    kind: str  # This is its class.
    word: Word | None  # This is what it does, if that is known.
    needs_vector: bool = False  # It works along axis 1, which holds the features only after the steps are pooled.


class PartKind(NamedTuple):
    """What a part is, as far as its names and shapes tell."""

    kind: str  # It is recurrent, one of NORMS, matrix, tensor or weightless, or else names something unsupported.
    description: str
    inputs: int = 0
    outputs: int = 0
    biased: bool = False
    lone: bool = False  # It is a matrix that is not called weight.

    @property
    def unsupported(self) -> bool:
        return self.kind not in ("recurrent", "matrix", "tensor", "weightless", *NORMS)


def is_lstm_name(name: str) -> bool:
    return name in arm.TENSORS or bool(names.NAME.fullmatch(name))


def is_weight_name(name: str) -> bool:
    return name in ("weight", "bias") or is_lstm_name(name)


def is_lstm(part: PartTensors) -> bool:
    return any(map(is_lstm_name, part))


def setting(part: PartTensors, key: str) -> Any:
    value = part.get(key)
    return value.value if isinstance(value, Setting) else None


def with_settings(word: Word, part: PartTensors) -> PartTensors:
    """Give a part the settings that select has for it, in the words of PyTorch's constructors."""
    layer, keys = describe(part) if word.settings else None, list[str]()
    if layer and layer.kind == "recurrent":
        keys = ["batch_first", *["nonlinearity"] * ("RNN" in layer.description)]
    elif layer and layer.kind in NORMS:
        keys = ["eps"]
    elif layer and layer.kind == "matrix" and not layer.biased:
        keys = ["bias", "max_norm", "norm_type"]
    settings = dict(word.only(keys))
    if settings.pop("bias", False) is not False:
        raise ModelError(f"select gives {word} a bias, but the file has none for it")
    settings |= {IS_DENSE: True} if "bias" in word.settings else {}
    return part | {key: Setting(value) for key, value in settings.items()}


def group(mapping: Mapping[str, Any]) -> dict[str, PartTensors]:
    parts: dict[str, PartTensors] = {}
    for key, value in mapping.items():
        prefix, _, name = str(key).rpartition(".")
        is_setting = name in arm.SETTINGS or isinstance(value, Setting)
        if not (is_weight_name(name) or is_setting or (prefix and name in _STATISTICS)):
            prefix, name = str(key), ""
        parts.setdefault(prefix or ROOT, {})[name] = value
    return parts


def prefix_of(name: str, part: PartTensors) -> str:
    """Return what comes before its tensors' short names in their keys."""
    return "" if name == ROOT else name + "." * ("" not in part)


def read_stages(name: str, part: PartTensors, first: bool) -> list[Stage]:
    tensors = Tensors(part, prefix_of(name, part))
    stages: list[Stage]
    if module := setting(part, WEIGHTLESS):
        if module.word is None:
            raise ModelError(f"select names {name}, but what that {module.kind} does is not known; name a word instead")
        stages = [selection.built_in(module.word, ())]
    elif any(map(names.NAME.fullmatch, part)):
        stages = list(names.read_layers(tensors))
    elif arm.TENSORS.intersection(part):
        stages = [Recurrent((arm.read_cell(tensors),))]
    elif (layer := describe(part)).kind in (*NORMS, "vector of weights"):
        stages = [(names.read_batch_norm if layer.kind == "BatchNorm" else names.read_layer_norm)(tensors)]
    elif layer.kind == "convolution":
        raise ModelError(
            f"{name} ({layer.description}) is not supported here, since a state dict records no stride or padding; "
            "export the model to ONNX"
        )
    else:
        matrix = tensors.take("" if "" in part else "weight", ("rows", "columns"))
        bias = tensors.take_optional("bias", (len(matrix),))
        embeds = first and bias is None and not setting(part, IS_DENSE)
        stages = [names.read_embedding(matrix, tensors) if embeds else Dense(matrix, bias)]
    tensors.check_all_used()
    return stages


def describe(part: PartTensors) -> PartKind:
    if is_lstm(part):
        return _describe_recurrent(part)
    if module := setting(part, WEIGHTLESS):
        return PartKind("weightless", module.kind)
    main = part.get("weight", next(iter(part.values())))
    shape = shape_of(main)
    sizes = " x ".join(map(str, shape)) or "scalar"
    if "running_mean" in part or ("weight" in part and len(shape) == 1):
        kind = "BatchNorm" if "running_mean" in part else "LayerNorm" if "bias" in part else "vector of weights"
        width = shape[0] if shape else 0
        return PartKind(kind, f"{kind} {sizes}", width, width)
    if "weight" in part and len(shape) > 2:
        return PartKind("convolution", f"convolution {sizes}")
    if len(shape) == 2 and holds_floats(main):
        return PartKind("matrix", sizes, shape[1], shape[0], "bias" in part, "" in part)
    if len(shape) == 2 and "weight" in part:
        return PartKind(f"{type_name(main)} matrix", f"{type_name(main)} {sizes}")
    return PartKind("tensor", sizes)


def _describe_recurrent(part: PartTensors) -> PartKind:
    try:
        layers = [stage for stage in read_stages(ROOT, part, first=False) if isinstance(stage, Recurrent)]
    except ModelError:
        types = [type_name(value) for name, value in part.items() if is_lstm_name(name) and not holds_floats(value)]
        kind = f"{types[0] if types else 'incomplete or damaged'} LSTM"
        return PartKind(kind, kind)
    cells, inputs, outputs = layers[0].cells, layers[0].input_size, layers[-1].output_size
    name = f"{'bidirectional ' * (len(cells) == 2)}{cells[0].family.upper()}"
    return PartKind("recurrent", f"{name} {inputs} -> {outputs}", inputs, outputs)
