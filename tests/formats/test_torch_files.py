"""Files as PyTorch's users save them: with other objects, whole, scripted, normed, pruned, quantised and damaged."""

import argparse
import collections
import enum
import io
import os
import pathlib
import pickle
import sys
import types
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner

import lstmext
from lstmext import ModelError
from lstmext.cli.main import main

torch = pytest.importorskip("torch", reason="these save fresh models from PyTorch; make frameworks installs it")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")
either_format = pytest.mark.parametrize("zipped", [True, False])


class Net(nn.Module):
    def __init__(self, kind="LSTM", inputs=5, **options):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = getattr(nn, kind)(inputs, 4, **options)
        self.fc = nn.Linear(8 if options.get("bidirectional") else 4, 3)
        self.eval()

    def forward(self, x):
        return self.fc(self.rnn(x)[0])


class Settings(dict):
    """A kind of dict, as Lightning's hyper-parameters are."""


class History(list):
    pass


class Phase(enum.Enum):
    TRAIN = 1


class Slotted:
    __slots__ = ("rate",)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    """pickle checks that a class can be found by its name."""
    module = types.ModuleType(__name__)
    vars(module).update(globals())
    monkeypatch.setitem(sys.modules, __name__, sys.modules.get(__name__, module))


@pytest.fixture
def save(tmp_path):
    def write(saved, zipped=True, name="m.pt", **options):
        torch.save(saved, tmp_path / name, _use_new_zipfile_serialization=zipped, **options)
        return tmp_path / name

    return write


def assert_runs_as(path, net, select="rnn,fc", inputs=5):
    x = torch.randn(6, 2, inputs, generator=torch.Generator().manual_seed(1))
    model = (
        lstmext.LSTM.from_arrays(path, select=select) if isinstance(path, dict) else lstmext.load(path, select=select)
    )
    np.testing.assert_allclose(model(x, batch_first=False)[0], net(x).detach(), atol=2e-6)


def record(net):
    config = argparse.Namespace(
        where=pathlib.Path("runs"), cache=collections.defaultdict(dict, a={}), phase=Phase.TRAIN
    )
    config.parent, slotted = config, Slotted()
    slotted.rate = 0.1
    tagged = torch.ones(2)
    tagged.note = config
    return {
        "hyper_parameters": Settings(config=config, criterion=nn.CrossEntropyLoss(torch.ones(3))),
        "optimizer": torch.optim.Adam(net.parameters()),
        "history": History([1, collections.deque([2]), {3}, frozenset([4]), b"5", bytearray(6), 1j, 2**80, range(3)]),
        "odd": [slotted, tagged, torch.eye(2).to_sparse(), torch.device("cpu"), torch.cuda.FloatTensor, os.getcwd],
        "scaler": argparse.Namespace(mean_=np.ones(5), count=np.int64(7)),
    }


@either_format
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize(
    "weights",
    [
        lambda net: net.state_dict(),
        lambda net: net,
        lambda net: Settings(net.state_dict()),
        lambda net: argparse.Namespace(best=net, current=net),
        lambda net: {key: value.numpy() for key, value in net.state_dict().items()},
    ],
)
def test_unknown_objects_are_passed_over(save, weights, protocol, zipped):
    net = Net(num_layers=2, bidirectional=True)
    rest = record(net)
    if not type(held := weights(net)).__name__.lower().endswith("dict"):
        del rest["hyper_parameters"]["criterion"]  # a second module, which would give the first a prefix
    assert_runs_as(save({"model": held, **rest}, zipped, pickle_protocol=protocol), net)


def leave_a_trace(path):
    pathlib.Path(path).touch()


@either_format
@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_that_a_file_names_is_imported_or_called(save, tmp_path, monkeypatch, protocol, zipped):
    class Call:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    trace, net = tmp_path / "trace", Net()
    (tmp_path / "planted.py").write_text(f"open({str(trace)!r}, 'w').close()\nclass Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    calls = [Call(os.system, (f"touch {trace}",)), Call(leave_a_trace, (str(trace),)), __import__("planted").Thing()]
    beside = save({"model": net.state_dict(), "calls": calls}, zipped, pickle_protocol=protocol)
    inside = save(net.state_dict() | {"fc.bias": calls[1]}, zipped, "inside.pt", pickle_protocol=protocol)
    del sys.modules["planted"]
    trace.unlink()

    with torch.serialization.safe_globals([leave_a_trace]):  # even what the program itself allows
        assert_runs_as(beside, net)
        with pytest.raises(ModelError, match=r"fc\.bias can't be read: it comes from .*leave_a_trace"):
            lstmext.load(inside, select="rnn,fc")
    assert not trace.exists() and "planted" not in sys.modules


def test_the_spellings_of_python_2_and_early_pytorch(save):
    class Early(pickle._Pickler):
        dispatch = pickle._Pickler.dispatch | {
            str: lambda self, text: self.write(
                pickle.BINSTRING + len(text).to_bytes(4, "little") + text.encode("latin1")
            )
        }

        def save(self, value, *more, **options):
            if isinstance(value, Slotted):  # a class of the old style
                self.write(pickle.MARK + b"cold\nStyle\n" + pickle.OBJ + pickle.NONE + pickle.POP)
            elif isinstance(value, np.ndarray):
                make, arguments, state = value.__reduce__()
                self.save_reduce(make, arguments, (*state[:-1], state[-1].decode("latin1")))
            elif isinstance(value, nn.Parameter):
                self.save_reduce(nn.Parameter, (), (value.data, None, None, True, False))
            else:
                super().save(value, *more, **options)

    net, early = Net(), types.SimpleNamespace(Pickler=Early, dump=pickle.dump, __name__="early")
    weights = dict(net.named_parameters()) | {"fc.bias": net.fc.bias.detach().numpy()}
    assert_runs_as(save({"model": weights, "old": Slotted()}, False, pickle_module=early), net)


@either_format
def test_a_whole_module_brings_its_settings(save, zipped):
    net = Net("RNN", nonlinearity="relu")
    net.fc = nn.Sequential(nn.LayerNorm(4, eps=0.1), nn.Linear(4, 3))
    net.group, net.__dict__["owner"] = nn.GroupNorm(2, 4), net
    path = save(net, zipped, "best.model")
    assert_runs_as(path, net, "rnn,fc.0,fc.1")
    with pytest.raises(ModelError, match="belongs to a GroupNorm"):
        lstmext.load(path, select="rnn,group")


def test_several_modules_go_by_their_paths(save):
    net = Net()
    assert_runs_as(save({"encoder": net.rnn, "head": net.fc.state_dict()}), net, "encoder,head")
    assert_runs_as(save({"model": net, "state_dict": net.state_dict()}), net)


def scripted(net, how, path, inputs=5):
    (torch.jit.script(net) if how == "script" else torch.jit.trace(net, torch.ones(2, 2, inputs))).save(path)
    return path


@pytest.mark.parametrize("name", ["m.pt", "m.jit"])
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_is_read_without_its_code(tmp_path, monkeypatch, how, name):
    net = Net(num_layers=2, bidirectional=True)
    with zipfile.ZipFile(scripted(net, how, tmp_path / "whole")) as whole, zipfile.ZipFile(tmp_path / name, "w") as cut:
        for member in whole.namelist():
            cut.writestr(member, b"not code" if "/code/" in member else whole.read(member))
    monkeypatch.delattr(torch.jit, "load")
    assert_runs_as(tmp_path / name, net)


def test_frozen_torchscript_is_named(tmp_path):
    torch.jit.freeze(torch.jit.script(Net())).save(tmp_path / "m.pt")
    with pytest.raises(ModelError, match=r"torch\.jit\.freeze"):
        lstmext.load(tmp_path / "m.pt")


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("weight_norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_in_every_container(save, tmp_path, weight_norm, dim):
    from safetensors.torch import save_file

    net = Net()
    for module, name in ((net.rnn, "weight_ih_l0"), (net.rnn, "weight_hh_l0"), (net.fc, "weight")):
        weight_norm(module, name, dim)
    for tensor in net.requires_grad_(False).parameters():
        tensor.uniform_(-1, 1)
    np.savez(tmp_path / "m.npz", **net.state_dict())
    save_file(net.state_dict(), tmp_path / "m.safetensors")
    sources = [net.state_dict(), save(net.state_dict()), tmp_path / "m.npz", tmp_path / "m.safetensors"]
    if weight_norm is nn.utils.weight_norm:
        sources.append(save(net, name="whole.pt"))
    for source in sources:
        assert_runs_as(source, net)


def test_pruning_is_applied_and_spectral_norm_is_not(save, tmp_path):
    from torch.nn.utils import prune

    net = Net()
    prune.l1_unstructured(net.rnn, "weight_hh_l0", 0.5)
    prune.l1_unstructured(nn.utils.weight_norm(net.fc), "weight_v", 0.1)
    net.fc._forward_pre_hooks.move_to_end(next(iter(net.fc._forward_pre_hooks)))
    for path in (save(net.state_dict()), scripted(net, "trace", tmp_path / "traced.pt")):
        assert_runs_as(path, net)
    for spectral_norm in (nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm):
        net.fc = spectral_norm(nn.Linear(4, 3))
        with pytest.raises(ModelError, match="are not applied"):
            lstmext.load(save(net.state_dict()), select="rnn,fc")


def quantise(net, config):
    """The quantised module, and the float one with the weights that it stands for."""
    from torch.ao import quantization

    configs = dict.fromkeys((nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.Linear), getattr(quantization, config))
    small = quantization.quantize_dynamic(net, configs | {nn.Embedding: quantization.float_qparams_weight_only_qconfig})
    for name, module in small.named_children():
        weights = module.get_weight() if hasattr(module, "get_weight") else {"weight": module.weight()}
        for key, value in weights.items():
            getattr(getattr(net, name), key).data.copy_(value.dequantize())
    return small


CONFIGS = ["default_dynamic_qconfig", "per_channel_dynamic_qconfig", "float16_dynamic_qconfig"]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(("layers", "bidirectional"), [(1, False), (2, False), (1, True), (2, True)])
@pytest.mark.parametrize("inputs", [4, 5])
def test_quantised_files(save, tmp_path, config, kind, layers, bidirectional, inputs):
    net = Net(kind, inputs, num_layers=layers, bidirectional=bidirectional)
    small = quantise(net, config)
    paths = [save(small.state_dict()), save(small.state_dict(), False, "old.pt"), save(small, name="whole.pt")]
    for source in (*paths, scripted(small, "trace", tmp_path / "traced.pt", inputs), small.state_dict()):
        assert_runs_as(source, net, inputs=inputs)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell"])
def test_quantised_cells_and_embeddings(save, config, kind):
    net = Net(kind)
    net.table, tokens = nn.Embedding(9, 5), np.arange(8).reshape(4, 2)
    small = quantise(net, config)
    want = lstmext.LSTM.from_arrays(net.state_dict(), select="table,rnn,fc", batch_first=False)(tokens)[0]
    for path in (save(small.state_dict()), save(small.state_dict(), False, "old.pt"), save(small, name="whole.pt")):
        np.testing.assert_allclose(
            lstmext.load(path, select="table,rnn,fc", batch_first=False)(tokens)[0], want, atol=1e-6
        )


def test_inspect_says_whether_what_is_selected_was_quantised(save):
    path = save(torch.ao.quantization.quantize_dynamic(Net(), {nn.Linear}).state_dict())
    for select in ("rnn", "rnn,fc"):
        shown = CliRunner().invoke(main, ["inspect", str(path), "--select", select]).stdout
        assert "lstm 5 -> 4" in shown and ("dequantised" in shown) == (select == "rnn,fc")


@pytest.mark.parametrize(
    ("options", "reading"), [({"num_layers": 2}, "layers"), ({"bidirectional": True}, "directions")]
)
def test_two_quantised_cells_that_fit_either_way_need_a_word(save, options, reading):
    net = Net(inputs=4, **options)
    path = save(quantise(net, CONFIGS[0]).state_dict())
    with pytest.raises(ModelError, match="write rnn:layers or rnn:directions"):
        lstmext.load(path, select="rnn")
    with pytest.raises(ModelError, match=f"--select rnn:{reading},POOLING,fc\n"):
        lstmext.load(path)
    assert_runs_as(path, lambda x: net.rnn(x)[0], f"rnn:{reading}", inputs=4)


@either_format
def test_a_file_that_is_cut_short_says_so(save, zipped):
    data = (path := save(Net().state_dict(), zipped)).read_bytes()
    for length in range(40, len(data) - 1, 37):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="cut short"):
            lstmext.load(path, select="rnn,fc")


def test_a_changed_weight_is_seen_where_there_are_checksums(save):
    net = Net()
    path = save(net.state_dict())
    path.write_bytes(path.read_bytes().replace(net.fc.bias.detach().numpy().tobytes(), bytes(12)))
    with pytest.raises(ModelError, match=r"damaged: m/data/5 can't be unpacked \(Bad CRC"):
        lstmext.load(path, select="rnn,fc")
    torch.serialization.set_crc32_options(False)
    try:
        assert_runs_as(save(net.state_dict()), net)
    finally:
        torch.serialization.set_crc32_options(True)


def zipped_members(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickle.dumps({"weight": [1.0]}), "a plain pickle"),
        (b"<!DOCTYPE html><html>", "it begins b'<!DOCTYPE"),
        (zipped_members("notes.txt"), "not PyTorch's: it holds notes.txt"),
        (zipped_members("m/version", "m/model.json"), "TorchScript from before PyTorch 1.3"),
        (zipped_members("m/archive_format"), "torch.export"),
    ],
    ids=range(5),
)
def test_other_kinds_of_file_are_named(tmp_path, data, cause):
    (tmp_path / "m.pt").write_bytes(data)
    with pytest.raises(ModelError, match=cause):
        lstmext.load(tmp_path / "m.pt")
