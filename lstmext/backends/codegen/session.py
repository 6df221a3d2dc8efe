"""The members of a session besides h and c."""

from __future__ import annotations

from lstmext.backends.codegen.literals import literal
from lstmext.ir.program import Program

_COUNTER_BYTES = 8


class Session:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._scratch: dict[str, tuple[int, int]] = {}  # floats, usually and on a small target
        self._memory_bytes = 0
        self.memory: list[str] = []  # declarations
        self.fills: list[str] = []  # statements, for the memory that does not start at zero

    def reserve(self, member: str, floats: int, rows: int = 1) -> str:
        """Return the C for a scratch array, which grows to the size that its largest user needs.

        That is `floats` for each of the `rows` that go together. A small target takes one row at a time.
        """
        usual, small = self._scratch.get(member, (1, 1))
        self._scratch[member] = max(usual, rows * floats), max(small, floats)
        return f"session->scratch.{member}"

    def remember(self, member: str, place: int, floats: int) -> str:
        """Declare the part of the program's memory that starts at `place`, and return the C for it."""
        self.memory.append(f"float {member}[{floats}];")
        self._memory_bytes += 4 * floats
        if initial := float(self._program.memory[place]):
            self.fills.append(f"fill(session->memory.{member}, {floats}, {literal(initial)});")
        return f"session->memory.{member}"

    def add_counter(self, member: str) -> str:
        """Declare a counter in the memory, which starts at zero, and return the C for it."""
        self.memory.append(f"size_t {member};")
        self._memory_bytes += _COUNTER_BYTES
        return f"session->memory.{member}"

    def scratch(self, prefix: str) -> list[str]:
        return [
            f"float {member}[{usual if usual == small else f'{prefix}_SMALL ? {small} : {usual}'}];"
            for member, (usual, small) in self._scratch.items()
        ]

    def size(self, is_small: bool) -> int:
        """Return the session's size in bytes, without the compiler's padding."""
        state = self._program.cells * sum(self._program.state_widths)
        return 4 * (state + sum(sizes[is_small] for sizes in self._scratch.values())) + self._memory_bytes
