"""Runs every float32 case that loads, in the given folders, through generated C."""

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path

import lstmext

from generated import assert_case_through_generated_c, load_case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="cases, or folders that hold them")
    parser.add_argument("--compiler", default="cc -std=c99 -O1", help="a command with its flags")
    parser.add_argument("--weights-file", action="store_true")
    options = vars(parser.parse_args())
    cases = sorted(meta.parent for folder in options.pop("folders") for meta in folder.rglob("case.json"))
    warnings.simplefilter("ignore")
    passed = failed = 0
    for case in cases:
        meta = json.loads((case / "case.json").read_text())
        path = min(case.glob("model.*"), key=lambda path: len(path.name))  # not the .onnx.data beside it
        try:
            model = load_case(path, meta)
        except lstmext.ModelError:
            continue
        if model.dtype != "float32":
            continue
        try:
            with tempfile.TemporaryDirectory() as folder:
                assert_case_through_generated_c(model, path, meta, Path(folder), **options)
            passed += 1
        except Exception as error:
            failed += 1
            print(f"{case.name}: {type(error).__name__}: {error}", flush=True)
    if left := len(cases) - passed - failed:
        print(f"{left} left out, which are refused or are not float32")
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0 or not passed)


if __name__ == "__main__":
    sys.exit(main())
