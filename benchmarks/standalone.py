"""Times generated C, built with -O3 -march=native, beside ONNX Runtime and simd on one thread.

All three are called from Python, and start each call from the same state.
"""

import argparse
import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import lstmext

from engines import Call, exact_result, with_lstmext, with_onnxruntime
from peer_models import Array
from timing import in_turns
from workloads import SUITES, Problem


def with_generated_c(problem: Problem, compiler: str, folder: Path) -> Call:
    shape = problem.shape
    _, source = lstmext.generate_c(lstmext.LSTM.from_arrays(problem.weights), folder, name="m", max_steps=shape.steps)
    (folder / "size.c").write_text('#include "m.h"\nsize_t session_size = sizeof(m_session);\n')
    flags = ["-std=c99", "-O3", "-march=native", "-shared", "-fPIC"]
    subprocess.run([compiler, *flags, source, folder / "size.c", "-o", folder / "m.so", "-lm"], check=True)
    library = ctypes.CDLL(str(folder / "m.so"))
    session = np.zeros(ctypes.c_size_t.in_dll(library, "session_size").value // 4, np.float32)
    state = np.concatenate([problem.h0.ravel(), problem.c0.ravel()])
    y = np.empty((shape.steps, 1, shape.directions * shape.hidden), np.float32)
    arguments = [ctypes.c_void_p(n) for n in (session.ctypes.data, problem.x.ctypes.data, shape.steps, y.ctypes.data)]

    def call() -> Array:
        session[: state.size] = state
        library.m_run(*arguments)
        return y

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compilers", nargs="+", default=["gcc", "clang"])
    compilers = parser.parse_args().compilers
    columns = ["ONNX Runtime", "simd", *compilers]
    print(f"| Workload, ms | {' | '.join(columns)} | {' | '.join(f'Speed-up, {name}' for name in compilers)} |")
    print(f"|---|{'--:|' * (len(columns) + len(compilers))}")
    for problem in (Problem(shape) for shape in SUITES["real"] if shape.batch == 1):
        with tempfile.TemporaryDirectory() as folder:
            calls = {"ONNX Runtime": with_onnxruntime(problem, 1), "simd": with_lstmext(problem, 1, "simd")}
            calls |= {name: with_generated_c(problem, name, Path(folder, str(at))) for at, name in enumerate(compilers)}
        for name, call in calls.items():
            np.testing.assert_allclose(call(), exact_result(problem.shape), atol=5e-6, rtol=0, err_msg=name)
        times = in_turns(calls)
        ratios = [f"**{times['ONNX Runtime'] / times[name]:.2f}**" for name in compilers]
        print(f"| {' | '.join([problem.shape.name, *(f'{t * 1e3:#.3g}' for t in times.values()), *ratios])} |")


if __name__ == "__main__":
    main()
