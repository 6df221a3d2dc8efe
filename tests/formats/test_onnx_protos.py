"""ONNX's classes are used without its package, which must neither be missed nor disturbed."""

import numpy as np
import pytest

from builders import normal, run_script

onnx = pytest.importorskip("onnx")
protos = pytest.importorskip("lstmext.formats.onnx.protos")


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("name", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT64", "INT32", "INT8", "UINT8", "BOOL"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_a_tensor_is_read_as_by_the_package(name, raw, shape):
    kind = getattr(onnx.TensorProto, name)
    values = np.asarray(9 * normal(*shape)).astype(np.int64).astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
    tensor = onnx.helper.make_tensor("t", kind, shape, values.tobytes() if raw else values.ravel(), raw)
    got = protos.array_of(tensor)
    assert (got.dtype, got.shape, got.tobytes()) == (values.dtype, shape, values.tobytes())
    assert protos.dtype_of(kind) == values.dtype


@pytest.mark.parametrize(
    "value", [1, 0.5, b"a", [1, 2], [0.5], [b"a"], onnx.TensorProto(name="t"), [onnx.TensorProto()]]
)
def test_an_attribute_is_read_as_by_the_package(value):
    assert protos.value_of(onnx.helper.make_attribute("a", value)) == value


def test_a_run_imports_only_what_it_needs_and_onnx_still_works(tmp_path):
    helper, path = onnx.helper, tmp_path / "model.onnx"
    weights = [onnx.numpy_helper.from_array(normal(1, 12, size), name) for name, size in (("W", 2), ("R", 3))]
    x, y = (helper.make_tensor_value_info(*one) for one in (("x", 1, ["T", "B", 2]), ("y", 1, ["T", "B", 3])))
    nodes = [
        helper.make_node("LSTM", ["x", "W", "R"], ["all"], hidden_size=3),
        helper.make_node("Constant", [], ["axis"], value_ints=[1]),
        helper.make_node("Squeeze", ["all", "axis"], ["y"]),
    ]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [x], [y], weights)), path)
    script = f"""
import sys, numpy
before = set(sys.modules)
import lstmext.cli.run
lstmext.load({str(path)!r})
print(sorted({{"onnx", "ml_dtypes", "scipy", "numpy.ma", "numpy.random", "zipfile"}} & set(sys.modules) - before))
import onnx
onnx.checker.check_model(onnx.load({str(path)!r}))
print(onnx.ModelProto is lstmext.formats.onnx.protos.ModelProto)
"""
    assert run_script(script, preamble="").split() == [b"[]", b"True"]
