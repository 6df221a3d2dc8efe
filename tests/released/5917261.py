"""Opens what release 5917261 stored: a bundle, a state file, and a pickle of a model and a stream.

The model has a memory, and no layout. The state file and the stream have seen the first five steps of x. Edit this only
to take an upgrade step that CHANGELOG.md gives. It writes into the current folder.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

import lstmext

SAVED = Path(__file__).parents[1] / "data" / "bundles"
CALL = np.load(SAVED / "v2_memory_call.npz")


def check(y, state):
    for got, name in zip((y, *state), "yhc", strict=True):
        np.testing.assert_allclose(got, CALL[name], atol=3e-6, strict=True)


if __name__ == "__main__":
    pickled, stream = pickle.loads((SAVED / "v2_memory.pickle").read_bytes())
    for model in (lstmext.load(SAVED / "v2_memory.npz"), pickled):
        check(*model(CALL["x"], batch_first=False))
    check(stream.feed(CALL["x"][5:], batch_first=False), stream.state)

    np.save("tail.npy", CALL["x"][5:])
    command = [Path(sys.executable).with_name("lstm-run"), SAVED / "v2_memory.npz", "tail.npy", "--time-major"]
    subprocess.run([*command, "--state", SAVED / "v2_memory_state.npz", "-o", "r.npz"], check=True)
    result = np.load("r.npz")
    check(result["y"], (result["h"], result["c"]))
    print("all as released")
