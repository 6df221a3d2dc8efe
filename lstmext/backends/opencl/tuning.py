"""Every tuning choice of the OpenCL back end. They follow from the device's limits and the sizes."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from lstmext.ir.stages import Cell

if TYPE_CHECKING:
    import pyopencl as cl

LARGEST_GROUP = 256  # the most that GPUs of every vendor run, and that leaves a work-item all of its registers
DENSE_SIDE = 16  # ACROSS in dense.cl
REDUCING_GROUP = 32  # for a softmax or a layer norm, most of which are narrow
WIDEST_STEP_TILE = 16
HELD_BYTES = 640  # of weights in a work-item's registers: 160 of the 255 that NVIDIA and AMD allow
BYTES_PER_LAUNCH = 512 << 10  # of weights that one work-group streams in the time that a launch takes
MOST_WAVES = 4  # beyond this, reading the weights once for each row costs more than launching tiles of rows
MOST_LOCAL_OUTPUTS = 1024

# Long calls go in runs of steps. That bounds the scratch memory, the wait for Ctrl-C, and a launch's time, which a GPU
# that drives a display limits to seconds.
RUN_BYTES = 128 << 20
RUN_WORK_PER_UNIT = 1 << 27  # multiply-adds
MOST_RUN_STEPS = 1 << 14


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


class Limits(NamedTuple):
    group: int  # a power of two
    local_bytes: int
    compute_units: int

    @classmethod
    def of(cls, device: cl.Device) -> Limits:
        widest = cls(LARGEST_GROUP, device.local_mem_size, device.max_compute_units)
        return widest.at_most(min(device.max_work_group_size, device.max_work_item_sizes[0]))

    def at_most(self, group: int) -> Limits:
        return self._replace(group=min(self.group, 1 << (group.bit_length() - 1)))


def dense_tile(limits: Limits, rows: int, columns: int) -> tuple[int, int]:
    """Return ROWS_EACH and the number of work-groups, for the tallest tile that leaves no compute unit idle."""
    for rows_each in (8, 4, 1):
        height = rows_each * limits.group // DENSE_SIDE
        groups = divide_up(rows, height) * divide_up(columns, 4 * DENSE_SIDE)
        if groups >= limits.compute_units and 2 * rows > height:
            break
    return rows_each, groups


def has_second_product(cell: Cell) -> bool:
    """Return whether a step has a second product: a projection, or the candidate's in a GRU that resets before it."""
    return cell.projection is not None or cell.kind == "gru_reset_before"


def takes_one_launch(limits: Limits, cell: Cell, sequences: int) -> bool:
    if cell.hidden_size > limits.group or cell.output_size > MOST_LOCAL_OUTPUTS:
        return False
    projects = has_second_product(cell)
    weights = (4 + projects) * cell.hidden_size * cell.output_size * cell.bias.itemsize
    worth = BYTES_PER_LAUNCH * (1 + (cell.norm_weights is not None) + projects)
    return weights <= worth and weights * divide_up(sequences, limits.compute_units) <= MOST_WAVES * worth


class Split(NamedTuple):
    """The constants of one_launch.cl."""

    splits: int
    chunks_each: int
    held: int


def split_depth(limits: Limits, cell: Cell) -> Split:
    chunks = divide_up(cell.output_size, 4)
    # With one chunk each, adding the parts would take longer than making them.
    each = max(min(2, chunks), divide_up(chunks, limits.group // cell.hidden_size))
    return Split(divide_up(chunks, each), each, min(each, HELD_BYTES // (16 * cell.bias.itemsize)))


class Tile(NamedTuple):
    """The constants of stepped.cl."""

    columns: int
    row_groups: int
    rows_each: int

    @property
    def rows(self) -> int:
        return self.row_groups * self.rows_each

    def groups(self, rows: int, columns: int) -> int:
        return divide_up(rows, self.rows) * divide_up(columns, self.columns)


_TILES = [Tile(WIDEST_STEP_TILE, 2, 8), Tile(WIDEST_STEP_TILE, 1, 8), Tile(8, 1, 8), Tile(8, 1, 4), Tile(8, 1, 1)]


def step_tile(limits: Limits, cell: Cell, batch: int, directions: int) -> Tile:
    """Return the largest tile that the batch fills and that keeps most compute units busy. Small ones reread more."""
    # Every work-item's sums meet in local memory, and then each is finished by a work-item of its own.
    fitting = [
        tile
        for tile in _TILES
        if tile.rows_each * limits.group * 4 * cell.bias.itemsize < limits.local_bytes
        and tile.rows * tile.columns <= limits.group
        and tile.rows <= max(2 * batch - 1, 4 * (batch > 1))
    ]
    shared = [tile for tile in fitting if tile.rows > 1] or _TILES[-1:]
    busy = (
        tile for tile in shared if 4 * directions * tile.groups(batch, cell.hidden_size) >= 3 * limits.compute_units
    )
    return next(busy, shared[-1])


def steps_in_a_run(limits: Limits, cell: Cell, sequences: int) -> int:
    sums = sequences * 4 * cell.hidden_size
    work = sums * (cell.input_weights.shape[1] + cell.output_size)
    most = min(RUN_BYTES // (sums * cell.bias.itemsize), RUN_WORK_PER_UNIT * limits.compute_units // work)
    return max(1, min(most, MOST_RUN_STEPS))
