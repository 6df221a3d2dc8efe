"""Imports run one way, and in no circle."""

import ast
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib import metadata
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "lstmext"
MAY_USE = {
    "ir": set(),
    "io": set(),
    "formats": {"ir", "io"},
    "backends": {"ir"},
    "runtime": {"ir", "io", "formats", "backends"},
    "pytorch": {"ir", "io", "formats", "backends", "runtime"},
    "batch": {"ir", "io", "formats", "backends", "runtime"},
}
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in MAY_USE
    for path in (PACKAGE / folder).rglob("*.py")
}


def imported_by(module):
    """Even those inside a function, or for the type checker alone."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            yield from [name for name in (f"{node.module}.{alias.name}", node.module) if name in FILES][:1]


@pytest.mark.parametrize("layer", MAY_USE)
def test_a_layer_imports_only_those_below_it(layer):
    own = [module for module in FILES if module.split(".")[1] == layer]
    assert own and {name.split(".")[1] for module in own for name in imported_by(module)} <= {layer, *MAY_USE[layer]}


def test_a_back_end_knows_no_spec():
    used = {name for module in FILES if module.startswith("lstmext.backends") for name in imported_by(module)}
    assert not used & {"lstmext.ir.spec", "lstmext.ir.lowering", "lstmext.ir.checks"}


def test_there_is_no_circle():
    TopologicalSorter({module: set(imported_by(module)) for module in FILES}).prepare()


def test_the_wheel_has_every_package():
    listed = re.findall(r'^    "(lstmext[\w.]*)",$', (PACKAGE.parent / "pyproject.toml").read_text("utf-8"), re.M)
    assert {module for module, path in FILES.items() if path.name == "__init__.py"} <= set(listed)


def test_the_extras_ask_for_releases_that_are_safe_and_work():
    assert {"torch>=2.10", "pyopencl>=2024.3"} <= {line.partition(";")[0] for line in metadata.requires("lstmext")}


def test_a_clone_that_is_not_built_says_so(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "lstmext", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    command = [sys.executable, "-S", "-c", "import lstmext; lstmext.load"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert f"imported from {tmp_path / 'lstmext'}, which is not built" in ended.stderr
