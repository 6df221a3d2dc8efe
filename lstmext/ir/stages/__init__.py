"""Every stage. Each states its own shape rule, its reach in time and its description."""

from lstmext.ir.stages.cell import Cell, CellKind
from lstmext.ir.stages.recurrent import FINAL, Final, Merge, Recurrent
from lstmext.ir.stages.sources import Constant, Embedding, Input, LengthMask, Mask
from lstmext.ir.stages.stepwise import (
    FUNCTIONS,
    IDENTITY,
    SIGMOID,
    TANH,
    Activation,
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
from lstmext.ir.stages.temporal import LAST, Crop, Flatten, Pad, Repeat, Reverse, Step, TimeSoftmax, Total, Unflatten
from lstmext.ir.stages.values import Kind, Value
from lstmext.ir.stages.windows import Convolution, Pool, Window

AnyMask = Mask | LengthMask
SourceStage = Input | Constant | Embedding | AnyMask
Stepwise = Activation | Dense | Scale | LayerNorm | L2Norm | Softmax | Reduce | Select | Join | Concatenate
Temporal = Crop | Pad | Reverse | TimeSoftmax | Step | Total | Flatten | Unflatten | Repeat
Stage = SourceStage | Stepwise | Temporal | Convolution | Pool | Recurrent | Final

__all__ = [
    "FINAL",
    "FUNCTIONS",
    "IDENTITY",
    "LAST",
    "SIGMOID",
    "TANH",
    "Activation",
    "AnyMask",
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
