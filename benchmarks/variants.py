"""Times the general cell on one thread, beside the engine that each variant comes from.

Needs onnx, onnxruntime and ai-edge-litert.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import lstmext

from peer_models import Array, arm_weights, litert_runner, onnx_lstm_model, onnxruntime_session, tflite_lstm_model
from timing import in_turns

STEPS, INPUTS, HIDDEN = 100, 128, 128


def peephole_and_clip(x: Array) -> tuple[bytes, Callable[[], Array]]:
    rng = np.random.default_rng(0)
    shapes = {"W": (4 * HIDDEN, INPUTS), "R": (4 * HIDDEN, HIDDEN), "B": (8 * HIDDEN,), "P": (3 * HIDDEN,)}
    stored = {
        name: (rng.uniform(-1, 1, (1, *shape)) / HIDDEN**0.5).astype(np.float32) for name, shape in shapes.items()
    }
    model = onnx_lstm_model({"X": x}, stored, hidden_size=HIDDEN, clip=1.0)
    session = onnxruntime_session(model)
    return model, lambda: session.run(None, {"X": x})[0][:, 0]


def all_arm_features(x: Array) -> tuple[bytes, Callable[[], Array]]:
    weights = arm_weights(INPUTS, HIDDEN, cifg=True, peephole=True, projection=HIDDEN // 2, norm=True)
    model = tflite_lstm_model(weights | {"cell_clip": 0.5, "projection_clip": 0.3}, x.shape)
    run = litert_runner(model)
    return model, lambda: run(x)


def compare(variant: Callable[[Array], tuple[bytes, Callable[[], Array]]], path: Path, batch: int) -> dict[str, float]:
    x = np.random.default_rng(1).normal(size=(STEPS, batch, INPUTS)).astype(np.float32)
    contents, peer = variant(x)
    path.write_bytes(contents)
    model = lstmext.load(path, batch_first=False)
    np.testing.assert_allclose(model(x)[0], peer(), atol=1e-5)
    return in_turns({"ours": lambda: model(x, threads=1), "peer": peer})


def main() -> None:
    print("| Cell | B | Peer | Peer, ms | lstmext, ms | Speed-up |\n|---|--:|---|--:|--:|--:|")
    variants = [
        ("Peepholes and clip", peephole_and_clip, "ONNX Runtime", "model.onnx"),
        ("All Arm features", all_arm_features, "LiteRT", "model.tflite"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for title, variant, peer_name, name in variants:
            for batch in (1, 16):
                ours, peer = compare(variant, Path(folder, name), batch).values()
                print(f"| {title} | {batch} | {peer_name} | {peer * 1e3:.2f} | {ours * 1e3:.2f} | {peer / ours:.2f} |")


if __name__ == "__main__":
    main()
