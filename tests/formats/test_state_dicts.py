"""Named weights in each container: a part is never taken for the whole, and what select leaves out is harmless."""

import json
import zipfile

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

import lstmext
from lstmext import LSTM, ModelError
from lstmext.cli.main import main

from builders import assert_same_bits, normal, torch_weights
from peer_models import arm_weights

pytestmark = pytest.mark.filterwarnings("error")
X = normal(4, 5)


def under(prefix, weights):
    return {f"{prefix}.{name}": value for name, value in weights.items()}


def lstm(name="lstm", inputs=5, hidden=7):
    return under(name, torch_weights(inputs, hidden))


def dense(name="fc", inputs=7, outputs=3):
    return under(name, {"weight": normal(outputs, inputs), "bias": normal(outputs)})


def batch_norm(name="bn", width=7):
    vectors = {key: normal(width) for key in ("weight", "bias", "running_mean")} | {"running_var": abs(normal(width))}
    return under(name, vectors | {"num_batches_tracked": np.array(3)})


NET = lstm() | dense()
EMBEDDING = {"table.weight": normal(9, 5)}


def assert_is_the_net(model):
    assert_same_bits(model(X), LSTM.from_arrays(NET, select="lstm,fc")(X))


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="reading .pt needs PyTorch; make frameworks installs it")


def as_tensors(torch, weights):
    def convert(array):
        if array.dtype.name.startswith("float8"):
            return torch.from_numpy(array.view("u1")).view(getattr(torch, array.dtype.name))
        return torch.from_numpy(array)

    return {name: convert(array) for name, array in weights.items()}


def save(request, path, weights):
    if path.suffix == ".npz":
        np.savez(path, **weights)
    elif path.suffix == ".safetensors":
        save_file(weights, path)
    else:
        torch = request.getfixturevalue("torch")
        torch.save(as_tensors(torch, weights), path)
    return path


@pytest.fixture(params=["arrays", ".npz", ".safetensors", ".pt"])
def load(request, tmp_path):
    def through_the_container(weights, select=None):
        if request.param == "arrays":
            return LSTM.from_arrays(weights, select=select)
        return lstmext.load(save(request, tmp_path / f"m{request.param}", weights), select=select)

    return through_the_container


NOT_WEIGHTS = [np.int8, np.uint8, np.int64, np.bool_, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@pytest.mark.parametrize("dtype", NOT_WEIGHTS)
@pytest.mark.parametrize("key", ["lstm.weight_hh_l0", "lstm.bias_ih_l0", "fc.weight", "fc.bias"])
def test_values_without_their_scales_are_not_weights(load, key, dtype):
    with pytest.raises(ModelError, match=rf"{key} (is \w+, and quantised|.*float8|must be an array of real)"):
        load(NET | {key: abs(NET[key] * 9).astype(dtype)}, "lstm,fc")


def test_nor_in_a_flat_list_or_under_arms_names():
    flat, arm = list(torch_weights().values()), arm_weights(5, 9)
    for rows in (flat[0].astype("i1"), list(flat[0].astype("i1"))):
        with pytest.raises(ModelError, match="weight_ih_l0 is int8"):
            LSTM.from_flat([rows, *flat[1:]])
    with pytest.raises(ModelError, match="cell_bias is int32"):
        LSTM.from_arrays(arm | {"cell_bias": arm["cell_bias"].astype("i4")})


def test_python_numbers_mean_what_they_say():
    model = LSTM.from_arrays(NET | {"fc.bias": [1, 0, 2]}, select="lstm,fc")
    assert_same_bits(model(X), LSTM.from_arrays(NET | {"fc.bias": np.float32([1, 0, 2])}, select="lstm,fc")(X))


@pytest.mark.parametrize("dtype", [*NOT_WEIGHTS, np.complex64])
def test_a_tensor_that_is_not_selected_may_have_any_type(load, dtype):
    weights = NET | {"other.weight": np.ones((2, 2), dtype)}
    assert_is_the_net(load(weights, "lstm,fc"))
    with pytest.raises(ModelError, match="--select lstm"):
        load(weights)


def test_an_npz_may_hold_a_pickle_that_is_not_selected(tmp_path):
    np.savez(tmp_path / "m.npz", **NET, config={"epochs": 3})
    assert_is_the_net(lstmext.load(tmp_path / "m.npz", select="lstm,fc"))


W, LORA = NET["fc.weight"], {"lora_A.weight": normal(2, 7), "lora_B.weight": normal(3, 2)}


@pytest.mark.parametrize(
    ("weights", "select", "named"),
    [
        (NET | {"fc.weight_scale": normal(3)}, "lstm,fc", "fc.weight_scale"),
        (torch_weights() | {"weight_hh_l0_mask": normal(28, 7)}, ".", "weight_hh_l0_mask"),
        (torch_weights() | {"weight_ih_l0.scale": normal(1)}, ".", "weight_ih_l0.scale"),
        (torch_weights() | {"lora_A": normal(2, 5)}, ".", "lora_A"),
        (lstm() | {"head": W, "head_scale": normal(1)}, "lstm,head", "head_scale"),
        (lstm() | {"fc.weight_orig": W}, "lstm,fc.weight_orig", "only a piece"),
        (lstm() | {"fc.weight_orig": W, "fc.weight_mask": W[:1]}, "lstm,fc", "shapes, .* differ"),
        (lstm() | {"fc.weight_v": W}, "lstm,fc.weight_v", "only a piece"),
        (lstm() | {"fc.weight_g": W, "fc.weight_v": W}, "lstm,fc", "not those of weight_norm"),
        (lstm() | {"fc.weight_g": normal(3, 1), "fc.weight_v": W.astype("i1")}, "lstm,fc", "weight_v is int8"),
        (lstm() | {"fc.weight_g": normal(3, 1), "fc.weight_v": 0 * W}, "lstm,fc", "must be finite"),
        (NET | {"fc.weight_g": normal(3, 1), "fc.weight_v": W}, "lstm,fc", "are not applied"),
        (lstm() | {"fc.parametrizations.weight.original": W}, "lstm,fc", "only a piece"),
        (NET | under("fc", LORA), "lstm,fc", "fc.lora_A"),
        (NET | under("adapter.fc", LORA), "lstm,fc", "adapter.fc.lora_A"),
        (lstm() | dense("fc.base_layer") | under("fc", LORA), "lstm,fc.base_layer", "fc.lora_A"),
        (lstm() | {"fc.kernel": W, "fc.bias": normal(3)}, "lstm,fc.kernel", "fc.bias"),
        (lstm() | {"fc_weight": W, "fc_bias": normal(3)}, "lstm,fc_weight", "fc_bias"),
    ],
)
def test_a_piece_of_a_weight_is_not_the_whole(load, weights, select, named):
    with pytest.raises(ModelError, match=named):
        load(weights, select)


def test_the_pieces_of_other_layers_do_not_matter(load):
    others = dense("b.fc") | under("b.fc", LORA) | {"fc2.weight_mask": W, "scale": normal(5)}
    assert_is_the_net(load(NET | others, "lstm,fc"))


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
@pytest.mark.parametrize("indexed", [False, True])
def test_a_shard_stands_for_all_of_them(request, tmp_path, suffix, indexed):
    names = [("first", "second")[n] + suffix if indexed else f"m-0000{n + 1}-of-00002{suffix}" for n in (0, 1)]
    homes = {key: names[key == "fc.bias"] for key in NET}
    paths = [save(request, tmp_path / name, {k: NET[k] for k in NET if homes[k] == name}) for name in names]
    if indexed:
        (tmp_path / f"m{suffix}.index.json").write_text(json.dumps({"weight_map": homes}))
    for path in paths:
        assert_is_the_net(lstmext.load(path, select="lstm,fc"))
    save(request, paths[1], dense())
    with pytest.raises(ModelError, match=r"an earlier shard also holds fc\.weight"):
        lstmext.load(paths[0], select="lstm,fc")
    paths[1].unlink()
    with pytest.raises(ModelError, match=f"one shard of 2, and its folder lacks {names[1]}"):
        lstmext.load(paths[0], select="lstm,fc")


def test_a_fold_is_not_a_shard(request, tmp_path):
    assert_is_the_net(lstmext.load(save(request, tmp_path / "fold-1-of-5.safetensors", NET), select="lstm,fc"))


def inside_itself(weights):
    loop = [weights]
    loop.append(loop)
    return loop


RECORD = {"loss": np.float32(0.5), np.int64(3): np.str_("a"), "weight_decay": np.float64(0.1), "none": np.zeros(0)}
RECORD |= {"rng": np.random.RandomState(0).get_state(), "weights": normal(3), "ragged": np.array([{}, 1], object)}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("wrap", "select"),
    [
        (lambda weights: [weights, {"state": {}}, 12], "lstm,fc"),
        (lambda weights: {"runs": (3, [weights])}, "lstm,fc"),
        (lambda weights: (weights, weights), "1.lstm,1.fc"),
        (lambda weights: {"model": weights, "history": [dict(weights)]}, "lstm,fc"),
        (inside_itself, "lstm,fc"),
        (lambda weights: {"model": weights, **RECORD}, "lstm,fc"),
        (lambda weights: weights | {"fc.bias": NET["fc.bias"]}, "lstm,fc"),
        (lambda weights: {"model": {k: np.asfortranarray(v).astype(">f4") for k, v in NET.items()}}, "lstm,fc"),
    ],
)
def test_checkpoints_with_lists_and_numpy(torch, tmp_path, wrap, select, zipped):
    torch.save(wrap(as_tensors(torch, NET)), tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    assert_is_the_net(lstmext.load(tmp_path / "m.pt", select=select))


def test_plain_numbers_that_belong_to_a_layer_are_kept(torch, tmp_path):
    arm, settings = arm_weights(5, 9), {"activation": "relu", "cell_clip": np.float32(0.1)}
    torch.save(as_tensors(torch, arm) | settings, tmp_path / "m.pt")
    assert_same_bits(lstmext.load(tmp_path / "m.pt")(X), LSTM.from_arrays(arm | settings)(X))
    for key in ("fc.weight_scale", "fc.scale"):
        torch.save(as_tensors(torch, NET) | {key: 0.5}, tmp_path / "m.pt")
        with pytest.raises(ModelError, match=key):
            lstmext.load(tmp_path / "m.pt", select="lstm,fc")


def test_numpy_opens_no_way_to_run_code_and_the_programs_allowances_stay(torch, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": NET, "trap": np.array([Trap()])}, tmp_path / "trap.pt")
    torch.save({"model": NET}, tmp_path / "m.pt")
    with torch.serialization.safe_globals([np.dtype, np.ndarray]):
        before = set(torch.serialization.get_safe_globals())
        assert_is_the_net(lstmext.load(tmp_path / "trap.pt", select="lstm,fc"))
        assert_is_the_net(lstmext.load(tmp_path / "m.pt", select="lstm,fc"))
        assert set(torch.serialization.get_safe_globals()) == before
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_that_is_called_npz_is_known_by_its_contents(torch, tmp_path):
    torch.save(as_tensors(torch, NET), tmp_path / "m.npz")
    with pytest.raises(ModelError, match="named weights don't say how their parts connect"):
        lstmext.load(tmp_path / "m.npz")


def test_a_zip_with_an_empty_member_is_not_empty(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr("notes", "")
    with pytest.raises(ModelError, match="not of arrays: it holds notes"):
        lstmext.load(tmp_path / "m.zip")


@pytest.mark.parametrize("version", ["2.9.1+cu128", "2.6.0", "2.10.0a0"])
def test_an_old_torch_opens_nothing(torch, tmp_path, monkeypatch, version):
    torch.save(as_tensors(torch, NET), tmp_path / "m.pt")
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.delattr(torch, "load")
    with pytest.raises(ModelError, match=r"CVE-2026-24747.*torch>=2\.10"):
        lstmext.load(tmp_path / "m.pt")


@pytest.mark.parametrize(
    ("weights", "select", "named"),
    [
        (lstm() | batch_norm() | dense(), "lstm,last,fc", r"bn \(BatchNorm 7\),"),
        (lstm("net.2") | dense("net.3", 7, 7) | dense("net.10"), "net.2,net.10", r"net\.3 \(7 x 7\),"),
    ],
)
def test_a_skipped_layer_is_named(load, weights, select, named):
    with pytest.raises(ModelError, match=f"select skips {named}") as refusal:
        load(weights, select)
    assert load(weights, f"{select},{str(refusal.value).split()[-1]}").output_size == 3


def test_only_an_order_that_means_something_counts(request, tmp_path):
    weights = lstm("a") | dense("b", 7, 7) | dense("c")
    with pytest.raises(ModelError, match="select skips b "):
        LSTM.from_arrays(weights, select="a,c")
    LSTM.from_arrays(weights, select="a,b")
    LSTM.from_arrays(lstm() | EMBEDDING | dense(), select="lstm,fc")
    LSTM.from_arrays(dict(sorted(weights.items())), select="a,c")
    lstmext.load(save(request, tmp_path / "m.safetensors", weights), select="a,c")


@pytest.mark.parametrize(
    ("weights", "suggestion"),
    [
        (EMBEDDING | NET, "table,lstm,POOLING,fc"),
        (dense() | lstm(), "lstm,POOLING,fc"),
        (lstm("z") | lstm("a", 7, 4) | dense("fc", 4), "z,a,POOLING,fc"),
        (under("model", NET) | under("twin", NET), "model.lstm,POOLING,model.fc"),
        (NET | dense("value", 7, 1), "lstm,POOLING,fc"),
        (lstm() | batch_norm() | dense(), "lstm,POOLING,bn,fc"),
        (lstm() | dense("fc1", 7, 4) | dense("fc2", 4) | batch_norm("bn", 4), "lstm,POOLING,fc1,*,bn,*,fc2"),
        (lstm() | dense("net.0", 7, 7) | dense("net.2", 7, 7) | dense("net.10"), "lstm,POOLING,net.0,*,net.2,*,net.10"),
        (batch_norm("in", 5) | lstm() | dense("hidden", 21, 7) | dense(), "in,lstm,POOLING,hidden,*,fc"),
        (EMBEDDING | dense("project", 5, 6) | lstm("lstm", 6) | dense(), "table,project,*,lstm,POOLING,fc"),
        (
            lstm("l1") | batch_norm("n1") | lstm("l2", 7, 4) | batch_norm("n2", 4) | dense("fc", 4),
            "l1,n1,l2,POOLING,n2,fc",
        ),
        ({"embed.weight": normal(9, 7)} | lstm("l", 7) | {"out.weight": normal(9, 7)}, "embed,l,POOLING,out"),
        (lstm() | dense("attention", 7, 1) | dense() | {"transitions": normal(3, 3)}, "lstm,POOLING,fc"),
        (NET | {"fc.weight_mask": W}, "lstm"),
        (NET | {"fc.bias": np.full(3, np.nan, "f4")}, "lstm"),
        ({"a.weight_ih_l0": normal(21, 5), "a.weight_hh_l0": normal(21, 7)} | dense(), "a,POOLING,fc"),
        ({"a.weight_ih_l0": normal(14, 5), "a.weight_hh_l0": normal(14, 7)} | lstm(), "lstm"),
        # A head that gives as many features as x has could also feed the cells.
        (dense("fc1", 7, 4) | dense("fc2", 4, 5) | lstm(), "lstm,POOLING,fc1,*,fc2"),
        (dense("mean", 7, 5) | dense("spread", 7, 5) | lstm(), "lstm,POOLING,mean"),
        (dense("fc", 14, 5) | lstm(), "lstm,POOLING,fc"),
        # These fit, but are easy to pass over.
        ({"fc.weight": normal(3, 7)} | lstm(), "lstm,POOLING,fc"),
        (lstm() | dense() | dense("hidden", 7, 7), "lstm,POOLING,hidden,*,fc"),
        # Attention is no part of a chain.
        (lstm() | {"mix.in_proj_weight": normal(21, 7)} | dense("mix.out_proj", 7, 7) | dense(), "lstm,POOLING,fc"),
        (lstm() | dense("attn.0", 7, 7) | dense("attn.2", 7, 1) | dense(), "lstm,POOLING,fc"),
        (lstm() | dense("W_q", 7, 7) | dense("key", 7, 7) | dense("v_proj", 7, 7) | dense(), "lstm,POOLING,fc"),
        (under("attention_net", NET), "attention_net.lstm,POOLING,attention_net.fc"),
    ],
)
def test_the_suggested_select_is_the_likely_whole_and_runs_once_it_is_filled_in(load, weights, suggestion):
    with pytest.raises(ModelError, match=r"from_torch.*--select") as refusal:
        load(weights)
    error = refusal.value
    assert error.suggestion == suggestion.replace("*", "ACTIVATION")
    if "POOLING" in suggestion:
        with pytest.raises(ModelError, match="stands for what the file does not record"):
            load(weights, error.suggestion)
    filled = suggestion.replace("*", "relu").replace("POOLING", "flatten" if "y.flatten(1)" in str(error) else "all")
    load(weights, filled + "".join(f",-{name}" for name in error.parts))


def test_inspect_says_what_an_outline_leaves_open(tmp_path):
    np.savez(path := tmp_path / "m.npz", **lstm(), **dense("a", 7, 4), **dense("b", 4), **dense("other", 9))
    shown = CliRunner().invoke(main, ["inspect", str(path)]).stdout
    order = ["from_torch", "--select lstm,POOLING,a,ACTIVATION,b", "y[:, -1]", "torch.cat([h_n", "F.relu", "out other"]
    assert [shown.index(words) for words in order] == sorted(shown.index(words) for words in order)


def test_no_guess_passes_over_what_cannot_be_run():
    with pytest.raises(ModelError, match=r"(?s)--select lstm\n.*leaves out conv, fc\."):
        LSTM.from_arrays(lstm() | {"conv.weight": normal(7, 7, 3)} | dense())


def test_nothing_is_suggested_where_nothing_runs(load):
    with pytest.raises(ModelError, match=r"lstm\.bias_ih_l0 is int8") as refusal:
        load(NET | {"lstm.bias_ih_l0": np.ones(28, "i1")})
    assert "--select" not in str(refusal.value)


def test_a_large_file_is_counted_and_fits_a_screen(tmp_path):
    weights = {}
    for block in (f"backbone.feature_extractor.residual_blocks.{number}" for number in range(300)):
        weights |= {f"{block}.conv.weight": normal(5, 5, 3)} | batch_norm(f"{block}.bn", 5)
    np.savez(path := tmp_path / "m.npz", **weights, **NET)
    refusals = []
    for select in (None, "absent", f"{block}.conv,{block}.bn,lstm"):
        with pytest.raises(ModelError) as refusal:
            lstmext.load(path, select=select)
        refusals.append(str(refusal.value))
    assert max(map(len, refusals)) < 20 * 80
    assert "convolution 5 x 5 x 3) is not supported" in refusals[2]
    shown, whole = (CliRunner().invoke(main, ["inspect", str(path), *more]).stdout for more in ([], ["--all"]))
    for text in (refusals[0], shown):
        assert "convolution (300)" in text and "LSTM 5 -> 7" in text and "--select lstm,POOLING,fc" in text
    assert len(shown.splitlines()) <= 22 and whole.count("BatchNorm 5") == 300


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("pooling", ["mean", "max", "flatten"])
@pytest.mark.parametrize("word", ["gelu", "silu", "selu"])
def test_cells_norms_and_words_mean_what_pytorch_means(kind, pooling, word):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    cell = getattr(torch.nn, kind)(5, 4, 2, bias=pooling != "max", bidirectional=True, batch_first=True)
    before, after = torch.nn.BatchNorm1d(5, affine=pooling != "max"), torch.nn.LayerNorm(8)
    head = torch.nn.Linear(8 * (6 if pooling == "flatten" else 1), 3)
    net = torch.nn.ModuleDict({"before": before, "cell": cell, "after": after, "head": head}).eval()
    for tensor in (*before.parameters(), before.running_mean, before.running_var, *after.parameters()):
        tensor.data.uniform_(0.5, 1.5)
    x = torch.from_numpy(normal(2, 6, 5))
    y, final = cell(before(x.mT).mT)
    y = getattr(torch.nn.functional, word)(after(y))
    want = head({"mean": y.mean(1), "max": y.amax(1), "flatten": y.flatten(1)}[pooling])

    model = LSTM.from_arrays(net.state_dict(), select=f"before,cell,after,{word},{pooling},head", batch_first=True)
    y, (h, c) = model(x)
    true_h, true_c = final if kind == "LSTM" else (final, torch.zeros_like(final))
    for got, true in ((y, want), (h, true_h), (c, true_c)):
        np.testing.assert_allclose(got, true.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("weights", "select", "message"),
    [
        (lstm() | {"act.weight": normal(7)}, "lstm,act", "may be a PReLU, an RMSNorm or a LayerNorm"),
        (lstm() | {"conv.weight": normal(5, 5, 3)}, "conv,lstm", "records no stride or padding"),
        (NET, "lstm:nonlinearity=relu,fc", "the setting nonlinearity, but its settings are batch_first"),
        (NET, "lstm,last:dim=1,fc", "the setting dim, but it has none"),
        (NET | batch_norm(), "lstm,bn:eps=small,fc", "eps"),
        (lstm(), "lstm,flatten", "needs a layer after it"),
        (lstm() | dense(inputs=15), "lstm,flatten,fc", "takes 15 features, but a step has 7"),
    ],
)
def test_what_a_state_dict_leaves_open_is_refused(weights, select, message):
    with pytest.raises(ModelError, match=message):
        LSTM.from_arrays(weights, select=select)


def test_settings_mean_what_pytorchs_constructors_mean(torch):
    nn = torch.nn
    torch.manual_seed(0)
    parts = {"embed": nn.Embedding(9, 5, max_norm=1.5, norm_type=1), "rnn": nn.RNN(5, 4, 1, "relu", batch_first=True)}
    net = nn.ModuleDict(parts | {"norm": nn.LayerNorm(4, eps=0.1), "first": nn.Linear(3, 5, bias=False)})
    tokens, x, functions = torch.arange(8).view(2, 4), torch.randn(2, 4, 3), nn.functional
    select = "embed:max_norm=1.5:norm_type=1,rnn:nonlinearity=relu:batch_first=True,norm:eps=1e-1"
    model = LSTM.from_arrays(net.state_dict(), select=f"{select},gelu:approximate=tanh,leaky_relu:negative_slope=0.5")
    wanted = functions.leaky_relu(functions.gelu(net.norm(net.rnn(net.embed(tokens))[0]), approximate="tanh"), 0.5)
    np.testing.assert_allclose(model(tokens)[0], wanted.detach(), atol=2e-6)
    model = LSTM.from_arrays(net.state_dict(), select="first:bias=False,rnn:nonlinearity=relu", batch_first=True)
    np.testing.assert_allclose(model(x)[0], net.rnn(net.first(x))[0].detach(), atol=2e-6)
