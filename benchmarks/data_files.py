"""Times tables beside pandas and at ten times their size, and measures the memory that an hour of sound takes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

import lstmext

from timing import in_turns

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL = lstmext.load(EXAMPLES / "forecast/model.npz")
PEAK = """
import re, sys
from lstmext.cli.start import lstm_run
try:
    lstm_run()
finally:
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def written(name: str, rows: int, columns: int = 1, series: int = 1) -> str:
    values = np.random.default_rng(0).standard_normal((rows * series, columns)).round(4)
    frame = pd.DataFrame(values, columns=[f"c{number}" for number in range(columns)])
    frame.insert(0, "Date", pd.date_range("2020-01-01", periods=rows, freq="min").repeat(series))
    if series > 1:
        frame.insert(0, "Shop", np.tile([f"s{number}" for number in range(series)], rows))
    frame.to_csv(name, index=False)
    return name


def ours(path: str, **options: object) -> Callable[[], None]:
    def run() -> None:
        report = lstmext.run_files(MODEL, path, "out", columns="c0", **options)  # type: ignore[arg-type]
        assert not report.failed, report.failed

    return run


def beside_pandas() -> None:
    long, wide = written("long.csv", 1_000_000), written("wide.csv", 2000, 3000)
    frame = pd.read_csv(long)
    predict = partial(MODEL.predict, frame.c0.to_numpy(), window=MODEL.inputs[0].steps)
    results = frame[["Date"]][-len(y := predict()) :].assign(y=y[:, 0])
    parts = {
        "read_csv": partial(pd.read_csv, long),
        "model": predict,
        "to_csv": partial(results.to_csv, "y.csv", index=False),
    }
    times = in_turns({"ours": ours(long), **parts}, rounds=1, budget=0)
    shown = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in times.items())
    print(f"a million rows: {times['ours'] / sum(map(times.__getitem__, parts)):.2f} times the sum ({shown})")
    times = in_turns({"ours": ours(wide), "read_csv": partial(pd.read_csv, wide)}, rounds=3, budget=0)
    print(f"one column of 3,000: {times['ours'] / times['read_csv']:.2f} times read_csv ({times['ours']:.2f} s)")


def growth() -> None:
    sizes: dict[str, Callable[[int], Callable[[], None]]] = {
        "rows": lambda n: ours(written(f"rows{n}.csv", 20_000 * n)),
        "columns": lambda n: ours(written(f"columns{n}.csv", 1000, 1000 * n)),
        "series": lambda n: ours(written(f"series{n}.csv", 100, series=300 * n), id="Shop", target="c0"),
        "series to forecast": lambda n: ours(written(f"ahead{n}.csv", 100, series=300 * n), id="Shop", forecast=14),
    }
    for name, make in sizes.items():
        times = in_turns({"one": make(1), "ten": make(10)}, rounds=2, budget=0)
        print(f"ten times the {name}: {times['ten'] / times['one']:.1f} times as long ({times['ten']:.2f} s)")


def an_hour_of_sound() -> None:
    """At another rate than the model's, so that it is resampled there and back."""
    with soundfile.SoundFile("hour.wav", "w", 44_100, 1) as sound:
        for _ in range(60):
            sound.write(np.random.default_rng(0).uniform(-0.1, 0.1, 60 * 44_100))
    for options in (["-o", "out.wav"], ["--plot", "out.png", "-o", "out.npy"]):
        command = [sys.executable, "-c", PEAK, str(EXAMPLES / "amp/amp.nam"), "hour.wav", *options]
        peak = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        print(f"an hour of sound, {' '.join(options)}: {int(peak) * 1024 / 1e6:.0f} MB at most")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in (beside_pandas, growth, an_hour_of_sound):
            part()
