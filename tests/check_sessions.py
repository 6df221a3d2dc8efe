"""Compares a session with ONNX Runtime's on each ONNX case that loads whole: check_sessions.py FOLDER...

The feeds are random, state included, in each of several shapes that ONNX Runtime accepts.
"""

import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import lstmext
from lstmext import onnxruntime as ours

TYPES = {"float": "float32", "double": "float64"}
# These are rows and steps. The long ones are frames of sound.
SIZES = ((3, 12), (1, 12), (2, 1), (1, 1), (4, 41), (2, 576), (1, 576), (1, 288), (2, 4000), (1, 20_000))
MOST_FEEDS = 6


def their_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    # Its optimiser crashes on a float16 file whose nodes are out of order.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def random_feeds(inputs, rows, steps, batch, constants, tokens):
    """`batch` is a slice, which picks the axis of the rows from each input's open ones."""
    rng, feeds = np.random.default_rng(0), {}
    for one in inputs:
        open_axes = [axis for axis, size in enumerate(one.shape) if not isinstance(size, int)]
        shape = [rows if at in open_axes[batch] else steps if at in open_axes else n for at, n in enumerate(one.shape)]
        dtype = np.dtype(TYPES.get(one.type[7:-1], one.type[7:-1]))
        is_real = dtype.kind == "f" and one.name not in tokens
        values = rng.uniform(-0.9, 0.9, shape) if is_real else rng.integers(0, min(steps, 3) + 1, shape)
        values = 8000 if one.name == "sr" and steps == 288 else constants.get(one.name, values)
        feeds[one.name] = np.broadcast_to(values, shape).astype(dtype)
    return feeds


def accepted(session, constants, tokens):
    """Yield feeds of several shapes that ONNX Runtime accepts, with its results."""
    seen = set()
    for rows, steps in SIZES:
        for batch in (slice(1), slice(-1, None), slice(0)):
            feeds = random_feeds(session.get_inputs(), rows, steps, batch, constants, tokens)
            if (shapes := tuple(x.shape for x in feeds.values())) in seen:
                break
            try:
                wanted = session.run(None, feeds)
            except Exception:  # Its errors have no base class of their own.
                continue
            seen.add(shapes)
            yield feeds, wanted
            break


def compare(path, meta):
    """Return the number of feeds that were compared, or None for a file that either runtime refuses."""
    if meta["oracle"].startswith("onnx.reference"):  # ONNX Runtime has no LSTM in float64.
        return None
    try:
        model = lstmext.load(path, constants=meta.get("constants"))
        theirs = their_session(path)
    except (lstmext.ModelError, onnxruntime.capi.onnxruntime_pybind11_state.Fail):
        return None
    if model._core.spec.dequantised:  # Its results can't be ONNX Runtime's, so it must be refused.
        with pytest.raises(lstmext.ModelError, match="rounds its data"):
            ours.InferenceSession(path)
        return None
    session, count = ours.InferenceSession(path), 0
    declared = [
        [(one.name, one.type) for one in (*each.get_inputs(), *each.get_outputs())] for each in (session, theirs)
    ]
    assert declared[0] == declared[1], declared
    assert [one.shape for one in session.get_inputs()] == [one.shape for one in theirs.get_inputs()]
    tokens = {port.name for port in model.inputs if port.kind == "tokens"}
    constants = {"sr": 16000, **meta.get("constants", {})}
    for feeds, wanted in islice(accepted(theirs, constants, tokens), MOST_FEEDS):
        shapes = {name: x.shape for name, x in feeds.items()}
        try:
            found, count = session.run(None, feeds), count + 1
        except lstmext.ModelError as error:  # ONNX Runtime also pools a sequence that is shorter than the window.
            assert "it leaves no steps" in str(error), error
            continue
        for one, y, want in zip(session.get_outputs(), found, wanted, strict=True):
            assert (y.shape, y.dtype) == (want.shape, want.dtype), f"{one.name} is {y.dtype} {y.shape} for {shapes}"
            allowed = max(meta["atol"], 2e-5) * max(1, np.abs(np.nan_to_num(want)).max(initial=0))
            is_close = np.allclose(y, want, atol=allowed, rtol=meta.get("rtol", 0), equal_nan=True)
            assert is_close, f"{one.name} is off by {np.abs(y - want).max():.1e} for {shapes}"
    assert count, "ONNX Runtime accepted none of the feeds"
    return count


def main(folders):
    counts, failed = [], 0
    for path in sorted(path for folder in folders for path in Path(folder).rglob("model.onnx")):
        try:
            counts.append(compare(path, json.loads(path.with_name("case.json").read_text("utf-8"))))
        except Exception as error:
            failed += 1
            print(f"{path.parent.name}: {type(error).__name__}: {str(error).removeprefix(str(path))[:300]}")
    print(f"{counts.count(None)} left out, which are quantised or which one runtime refuses")
    print(f"{sum(filter(None, counts))} feeds compared")
    print(f"{len(counts) - counts.count(None)} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
