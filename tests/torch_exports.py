"""Small PyTorch networks, exported to ONNX. Importing this skips a test module where PyTorch is missing."""

import numpy as np
import pytest

import lstmext
from lstmext.runtime.model import core_of

from builders import normal

torch = pytest.importorskip("torch", reason="these export fresh models from PyTorch; make frameworks installs it")
nn, F = torch.nn, torch.nn.functional


class Net(nn.Module):
    """Batch-first layers of four features, and a function that connects them. A wrong axis still fits."""

    def __init__(self, connect, **layers):
        super().__init__()
        torch.manual_seed(0)
        self.connect = connect
        self.a, self.b = nn.LSTM(4, 4, batch_first=True), nn.LSTM(4, 4, batch_first=True)
        self.fc, self.score, self.wide = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(8, 4)
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.eval().requires_grad_(False)
        for name, tensor in self.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(*((0.5, 1.5) if "running_var" in name else (-0.7, 0.7)))

    def y(self, x):
        return self.a(x)[0]

    def forward(self, x, other=None):
        return self.connect(self, x) if other is None else self.connect(self, x, other)


def swap(x):
    return x.transpose(1, 2)


def over_time(*layers):
    """Channels-first layers, before and after an LSTM."""
    return Net(lambda n, x: swap(n.f(swap(n.y(swap(n.f(swap(x))))))), f=nn.Sequential(*layers))


def after(layer):
    return Net(lambda n, x: n.f(n.y(x)), f=layer)


def example(*shape):
    return torch.from_numpy(normal(*shape, seed=sum(shape)))


def load(tmp_path, net, *inputs, dynamo=False, free=(), **options):
    names = ["x", "other"][: len(inputs)]
    axes = [[axis for axis in free if axis < max(1, x.ndim - (x.is_floating_point() and x.ndim < 4))] for x in inputs]
    if dynamo and free:
        options["dynamic_shapes"] = [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes]
    elif free:
        options["dynamic_axes"] = dict(zip(names, axes, strict=True))
    torch.backends.mha.set_fastpath_enabled(False)  # That path can't be exported.
    torch.onnx.export(net, inputs, tmp_path / "m.onnx", dynamo=dynamo, input_names=names, verbose=False, **options)
    return lstmext.load(tmp_path / "m.onnx")


def assert_gives(got, want):
    got, want = (part if isinstance(part, tuple) else (part,) for part in (got, want))
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-5, rtol=1e-5, strict=True)


def stages_of(model):
    spec = core_of(model).spec
    return [spec.describe(place).split(" ")[0] for place in range(len(spec.inputs), len(spec.nodes))]


FIXED, FREE, DYNAMO = {"opset_version": 14}, {"free": (0, 1)}, {"dynamo": True}
