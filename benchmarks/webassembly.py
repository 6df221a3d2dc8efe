"""Times a model's WebAssembly in Node beside native ONNX Runtime: webassembly.py silero_vad.onnx

The file must take one step and its state. Both are called once for each step, on one thread, and take turns.
"""

import argparse
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from sessions import feeds_for

import lstmext
from lstmext.backends.codegen.javascript import build_command

from peer_models import onnxruntime_session
from timing import median_seconds

# It prints its first result, and then the seconds of a step for each line that it reads.
TIMER = """
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { load } from "./model.mjs";
const stream = (await load()).stream(), x = new Float32Array(new Uint8Array(readFileSync("x")).buffer);
console.log(stream.step(x).join(" "));
for await (const _ of createInterface(process.stdin)) {
    const started = performance.now();
    for (let step = 0; step < 2000; step++) stream.step(x);
    console.log((performance.now() - started) / 2000 / 1000);
}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    model, session = lstmext.load(arguments.path), onnxruntime_session(arguments.path.read_bytes(), 1)
    feeds, name = feeds_for(session, model.input_size), model.inputs[0].name
    feeds = {key: x if key in (name, "sr") else np.zeros_like(x) for key, x in feeds.items()}
    theirs = partial(session.run, None, feeds)
    with tempfile.TemporaryDirectory() as folder:
        lstmext.generate_c(model, folder, name="model", target="js")
        subprocess.run(build_command("model").split(), cwd=folder, check=True)
        Path(folder, "x").write_bytes(feeds[name].tobytes())
        Path(folder, "timer.mjs").write_text(TIMER)
        size, pipe = Path(folder, "model.wasm").stat().st_size, subprocess.PIPE
        with subprocess.Popen(["node", "timer.mjs"], cwd=folder, stdin=pipe, stdout=pipe, text=True) as node:
            assert node.stdin and node.stdout
            np.testing.assert_allclose(np.array(node.stdout.readline().split(), float), theirs()[0].ravel(), atol=1e-4)
            turns = []
            for _ in range(arguments.rounds):
                print(file=node.stdin, flush=True)
                turns.append((float(node.stdout.readline()), median_seconds(theirs, 0.1)))
    ours, native = (statistics.median(times) * 1e6 for times in zip(*turns, strict=True))
    ratio = statistics.median(second / first for first, second in turns)
    print(f"a step takes {ours:.1f} us in {size / 1e6:.2f} MB of WebAssembly, and {native:.1f} us on ONNX Runtime")
    print(f"speed-up: {ratio:.2f}")


if __name__ == "__main__":
    main()
