"""Stored pickles keep opening, and new ones name only one module of lstmext."""

import pickle
import pickletools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lstmext
from lstmext.runtime.model import core_of

SAVED = Path(__file__).parents[1] / "data" / "bundles"
CALL = np.load(SAVED / "v2_memory_call.npz")
MODEL = lstmext.load(SAVED / "v2_memory.npz", batch_first=False)


def modules_in(data):
    """Return the modules of lstmext that a pickle names. lstmext.json is an entry of a bundle, and no module."""
    texts = (text.split(" ")[0] for _, text, _ in pickletools.genops(data) if isinstance(text, str))
    return {text for text in texts if re.fullmatch(r"lstmext(\.\w+)*", text)} - {"lstmext.json"}


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_a_new_pickle_names_one_module(protocol):
    stream = MODEL.stream()
    for thing in (MODEL, core_of(MODEL), stream, stream.state, lstmext.Workspace()):
        data = pickle.dumps(thing, protocol)
        assert modules_in(data) == {"lstmext.model"}
        assert type(pickle.loads(data)) is type(thing)


def test_a_workspace_names_that_module_before_any_model_is_loaded():
    script = "import lstmext, pickle, sys; sys.stdout.buffer.write(pickle.dumps(lstmext.Workspace()))"
    assert modules_in(subprocess.check_output([sys.executable, "-c", script])) == {"lstmext.model"}


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("v1", {"model", "cpu.engine"}),
        ("v2_memory", {"model", "runtime.core", "runtime.stream"}),
        ("v2_workspace", {"backends.cpu.engine"}),
        ("v3_stream", {"model"}),
    ],
)
def test_a_stored_pickle_opens_in_a_fresh_process(name, modules):
    data = (SAVED / f"{name}.pickle").read_bytes()
    assert modules_in(data) == {f"lstmext.{module}" for module in modules}
    subprocess.run([sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)"], input=data, check=True)


def test_a_stored_stream_and_its_state_carry_on():
    """Both have seen the first five steps of x."""
    stream, state, workspace = pickle.loads((SAVED / "v3_stream.pickle").read_bytes())
    for y in (stream.feed(CALL["x"][5:]), MODEL(CALL["x"][5:], state, workspace=workspace)[0]):
        np.testing.assert_allclose(y, CALL["y"], atol=3e-6, strict=True)


def test_a_stored_accelerated_module_runs():
    torch = pytest.importorskip("torch")
    data, x = (SAVED / "v2_accelerated.pickle").read_bytes(), torch.ones(4, 1, 2)
    assert modules_in(data) == {"lstmext.pytorch.swapped"}
    for layer in pickle.loads(data):
        wanted, _ = layer(x)  # PyTorch runs the layer itself while it records gradients
        with torch.no_grad():
            torch.testing.assert_close(layer(x)[0], wanted)
        assert layer._lstmext_packed.model
