"""`precision=`: what goes narrow, what keeps it, and what refuses it."""

import copy
import gc
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import lstmext
from lstmext import LSTM, InputError, ModelError, limits
from lstmext.formats.common.chain import chain_of
from lstmext.ir import program as ops
from lstmext.ir.quantised import MOST_INPUTS, Quantised, quantised_matrix
from lstmext.ir.quantising import matrices_of
from lstmext.ir.stages import TANH, Cell, Convolution, Dense, Embedding, Recurrent, Scale, Window

import reference
from builders import (
    QUANTISED_TOLERANCE,
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    in_each_precision,
    model_of,
    normal,
    program_of,
    random_call,
    spec_of,
    time_major,
    torch_layer,
    torch_model,
    torch_weights,
)

H = 128
WEIGHTS = torch_weights(inputs=H, hidden=H)
LAYER = torch_layer(inputs=H, hidden=H)
X = normal(5, 2, H)


def matrix(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)


def layer(kind, gates):
    return Recurrent((Cell(matrix(gates * H, H), matrix(gates * H, H, seed=1), normal(gates * H), kind=kind),))


def scaling(seed):
    return Scale(1 + normal(H, seed=seed) / 8, normal(H, seed=seed + 1) / 8)


def products(model):
    """Every matrix that the back end is given."""
    found = [op for one in program_of(model).passes for op in one.ops]
    cells = [matrix for op in found if isinstance(op, ops.Recur) for _, matrix in matrices_of(op.cell)]
    return cells + [op.weights for op in found if isinstance(op, ops.Product)]


def types(model):
    return [one.values.dtype.name if isinstance(one, Quantised) else one.dtype.name for one in products(model)]


CHAINS = {
    "both ways": [torch_layer(inputs=H, hidden=H, bidirectional=True)],
    "projection": [torch_layer(inputs=H, hidden=2 * H, projection=H)],
    "gru": [layer("gru", 3), layer("gru_reset_before", 3)],
    "rnn": [layer("rnn", 1)],
    "embedding": [Embedding(normal(200, H)), LAYER],
    "dense": [LAYER, Dense(matrix(2 * H, H), normal(2 * H)), Dense(matrix(H, H), None, groups=2)],
    "convolution": [Convolution(matrix(H, 3, 50), normal(H), Window(3, before=1, after=1)), LAYER],
    "inside a step": [LAYER, Convolution(matrix(H, 4, 32), None, Window(4, before=1, positions=4))],
    "scalings": [scaling(2), LAYER, Dense(matrix(H, H)), scaling(4), TANH],
}


@in_each_precision
@pytest.mark.parametrize("name", CHAINS)
def test_every_large_product_goes_narrow_and_stays_close(name, precision):
    spec = chain_of(CHAINS[name], False)
    model = model_of(spec, precision=precision)
    assert set(types(model)) == {precision} and all(one.values.ndim == 2 for one in products(model))
    assert (model.precision, model.backend, model.dtype) == (precision, "simd", np.float32)
    assert program_of(model).parameter_count >= spec.parameter_count - 4 * H
    x, state, lengths = random_call(model, 5, 3, ragged=True)
    got = model(x, state, lengths=lengths)
    assert_close(got, reference.run(spec, x, state, lengths), QUANTISED_TOLERANCE[precision])
    assert_same_bits(pickle.loads(pickle.dumps(model))(x, state, lengths=lengths), got)


@pytest.mark.parametrize(
    ("stages", "stays"), [([scaling(2), LAYER], True), ([LAYER, Dense(matrix(H, H)), scaling(4), TANH], False)]
)
def test_only_a_scaling_after_a_product_is_folded_and_it_keeps_its_name(stages, stays):
    spec = chain_of(stages)
    narrow, full = program_of(model_of(spec, precision="int8")), program_of(model_of(spec))
    assert narrow.stages == full.stages
    assert any(isinstance(op, ops.Combine) for one in narrow.passes for op in one.ops) == stays


def test_nothing_is_folded_into_integers():
    _, (cells, _), (dense, _) = spec_of(model_of(chain_of([LAYER, Dense(matrix(H, H))]), precision="int16")).nodes
    spec = replace(chain_of([scaling(2), cells, scaling(4), dense, scaling(6)]), precision="int16")
    model = model_of(spec)
    assert set(types(model)) == {"int16"}
    assert_close(model(X), model_of(spec, precision="full")(X), QUANTISED_TOLERANCE["int16"])


@in_each_precision
def test_a_small_model_keeps_its_bits_and_what_was_asked(tmp_path, precision):
    spec, x = chain_of([Scale(normal(5)), torch_layer()]), normal(4, 5)
    (model := model_of(spec, precision=precision)).save(tmp_path / "model.npz")
    assert set(types(model)) == {"float32"}
    assert model.precision == lstmext.load(tmp_path / "model.npz").precision == precision
    assert_same_bits(model(x), model_of(spec, "simd")(x))


@in_each_precision
def test_a_bundle_may_have_a_narrow_head_on_a_tiny_cell(precision):
    head = Dense(quantised_matrix(matrix(4, 16), precision), normal(4))
    spec, x = replace(chain_of([torch_layer(inputs=1, hidden=16), head], False), precision=precision), normal(9, 1)
    assert_close(model_of(spec)(x), model_of(spec, precision="full")(x), QUANTISED_TOLERANCE[precision])


def test_each_matrix_is_judged_alone():
    assert types(torch_model(precision="int8", inputs=1, hidden=H)) == ["float32", "int8"]
    assert types(torch_model(precision="int16", inputs=MOST_INPUTS["int16"] + 1, hidden=H)) == ["float32", "int16"]


def test_a_shared_matrix_is_narrowed_once_but_counts_against_the_limit_at_each_use(monkeypatch):
    spec = chain_of([LAYER] * 3)
    assert len(set(map(id, products(model_of(spec, precision="int8"))))) == 2
    monkeypatch.setattr(limits, "MOST_BYTES", 5 * 4 * H * H)
    with pytest.raises(ModelError, match="that its stages use"):
        model_of(spec, precision="int8")


def test_the_model_holds_no_float_copy():
    time_major(WEIGHTS, precision="int8")
    tracemalloc.start()
    try:
        model = time_major(WEIGHTS, precision="int8")
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 2 * spec_of(model).parameter_count


@pytest.mark.parametrize("precision", ["int16", "int8", "full", None])
def test_every_way_to_a_model_takes_it_and_copies_keep_it(tmp_path, precision):
    np.savez(tmp_path / "w.npz", **WEIGHTS)
    lstmext.validate(tmp_path / "w.npz", precision=precision)
    model = time_major(WEIGHTS, precision=precision)
    others = [
        lstmext.load(tmp_path / "w.npz", batch_first=False, precision=precision),
        copy.copy(model),
        copy.deepcopy(model),
    ]
    for other in (*others, LSTM.from_flat(list(WEIGHTS.values()), precision=precision)):
        assert other.precision == precision and (f"precision={precision}" in repr(other)) == bool(precision)
        assert_same_bits(other(X), model(X))


@in_each_precision
def test_the_onnx_operator_takes_it(precision):
    arrays = X, matrix(4 * H, H)[None], matrix(4 * H, H, seed=1)[None]
    difference = np.abs(lstmext.onnx_lstm(*arrays, precision=precision)[0] - lstmext.onnx_lstm(*arrays)[0]).max()
    assert 0 < difference < QUANTISED_TOLERANCE[precision]


def test_auto_means_simd_even_without_vector_kernels(monkeypatch):
    monkeypatch.setenv("LSTMEXT_ISA", "generic")
    assert [torch_model(precision=one).backend for one in ("int8", "full")] == ["simd", "blas"]


@pytest.mark.parametrize("make", [LSTM.from_arrays, lstmext.validate])
@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (WEIGHTS, {"precision": "int4"}, "precision is 'int4', but must be None or one of int16, int8, full"),
        (WEIGHTS, {"precision": np.dtype("int8")}, "but must be None or one of"),
        (WEIGHTS, {"precision": "int8", "backend": "blas"}, "blas back end has no int8 kernels"),
        (WEIGHTS, {"precision": "int16", "backend": "opencl"}, "opencl back end has no int16 kernels"),
        ({key: value.astype(float) for key, value in WEIGHTS.items()}, {"precision": "int8"}, "dtype='float32'"),
    ],
)
def test_refusals(make, weights, options, message):
    with pytest.raises(InputError, match=message):
        make(weights, **options)


@pytest.fixture
def bundle(tmp_path):
    time_major(WEIGHTS, precision="int8").save(tmp_path / "int8.npz")
    return tmp_path / "int8.npz"


@pytest.mark.parametrize("options", [{"backend": "blas"}, {"dtype": "float64"}, {"precision": "full"}])
def test_a_narrow_bundle_runs_widened(bundle, options):
    model = lstmext.load(bundle, **options)
    assert model.precision == options.get("precision") and spec_of(model).dequantised
    assert set(types(model)) == {model.dtype.name}
    for wide, narrow in zip(products(model), products(lstmext.load(bundle)), strict=True):
        np.testing.assert_array_equal(wide, narrow.widened())
    assert_matches_reference(model, X)


def test_a_narrow_bundle_is_rounded_again_for_another_precision(bundle, tmp_path):
    (finer := lstmext.load(bundle, precision="int16")).save(tmp_path / "int16.npz")
    assert (finer.precision, set(types(finer))) == ("int16", {"int16"})
    assert_close(finer(X), lstmext.load(bundle, precision="full")(X), QUANTISED_TOLERANCE["int16"])
    coarser = lstmext.load(tmp_path / "int16.npz", precision="int8")
    assert (coarser.precision, set(types(coarser))) == ("int8", {"int8"})
    assert_close(coarser(X), finer(X), QUANTISED_TOLERANCE["int8"])


def test_narrow_arrays_are_copied(bundle):
    arrays = dict(np.load(bundle))
    model = time_major(arrays)
    assert not any(np.shares_memory(one.values, array) for one in products(model) for array in arrays.values())
    assert all(array.flags.writeable for array in arrays.values())


def test_generated_c_refuses_a_request_and_keeps_a_bundles_integers(bundle, tmp_path):
    with pytest.raises(InputError, match="generated C has no int8 kernels"):
        lstmext.generate_c(lstmext.load(bundle, precision="int8"), tmp_path, name="m")
    models = lstmext.load(bundle), lstmext.load(bundle, precision="full")
    first, second = (lstmext.generate_c(model, tmp_path, name="m")[1].read_text() for model in models)
    assert "const int8_t weights_" in first and "const int8_t weights_" not in second


@pytest.mark.parametrize(("forget_bias", "kept"), [(0, "int8"), (4, "int16")])
def test_a_cell_that_would_add_up_its_rounding_keeps_16_bits(tmp_path, forget_bias, kept):
    weights = {name: 20 * value for name, value in torch_weights(inputs=20, hidden=64).items()}
    weights["bias_ih_l0"][64:128], weights["bias_hh_l0"][64:128] = forget_bias, 0
    model, x = time_major(weights, precision="int8"), normal(5, 20)
    assert spec_of(model).cells[0].recurrent_weights.values.dtype == kept
    model.save(tmp_path / "model.npz")
    assert_same_bits(lstmext.load(tmp_path / "model.npz")(x), model(x))
