"""Every stage. Each states its own shape rule, its reach in time and its description."""

from lstmext.ir.stages.attention import Attention
from lstmext.ir.stages.cell import Cell, CellKind
from lstmext.ir.stages.recurrent import FINAL, Final, Merge, Recurrent
from lstmext.ir.stages.sources import Constant, Embedding, Input, LengthMask, Mask
from lstmext.ir.stages.stepwise import (
    FUNCTIONS,
    IDENTITY,
    SIGMOID,
    TANH,
    Activation,
    ArgMax,
    Concatenate,
    Dense,
    Join,
    L2Norm,
    LayerNorm,
    Operation,
    Reduce,
    Reduction,
    Scale,
    Select,
    Softmax,
)
from lstmext.ir.stages.temporal import (
    LAST,
    Crop,
    Flatten,
    GroupNorm,
    Pad,
    PadMode,
    Repeat,
    Reverse,
    Step,
    TimeSoftmax,
    Total,
    Unflatten,
)
from lstmext.ir.stages.values import Kind, Value
from lstmext.ir.stages.windows import Convolution, Pool, Window

AnyMask = Mask | LengthMask
SourceStage = Input | Constant | Embedding | AnyMask
Stepwise = Activation | Dense | Scale | LayerNorm | L2Norm | Softmax | Reduce | ArgMax | Select | Join | Concatenate
Temporal = Crop | Pad | Reverse | TimeSoftmax | GroupNorm | Step | Total | Flatten | Unflatten | Repeat
Stage = SourceStage | Stepwise | Temporal | Convolution | Pool | Attention | Recurrent | Final

__all__ = [
    "FINAL",
    "FUNCTIONS",
    "IDENTITY",
    "LAST",
    "SIGMOID",
    "TANH",
    "Activation",
    "AnyMask",
    "ArgMax",
    "Attention",
    "Cell",
    "CellKind",
    "Concatenate",
    "Constant",
    "Convolution",
    "Crop",
    "Dense",
    "Embedding",
    "Final",
    "Flatten",
    "GroupNorm",
    "Input",
    "Join",
    "Kind",
    "L2Norm",
    "LayerNorm",
    "LengthMask",
    "Mask",
    "Merge",
    "Operation",
    "Pad",
    "PadMode",
    "Pool",
    "Recurrent",
    "Reduce",
    "Reduction",
    "Repeat",
    "Reverse",
    "Scale",
    "Select",
    "Softmax",
    "SourceStage",
    "Stage",
    "Step",
    "TimeSoftmax",
    "Total",
    "Unflatten",
    "Value",
    "Window",
]
