"""Imports run one way, and in no circle."""

import ast
import re
import shutil
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path

import pytest

import lstmext.cli

PACKAGE = Path(lstmext.__file__).parent
CORE = {"ir", "io", "formats", "backends"}
TRACER = {"ir", "formats.trace", "formats.trace.fuse", "formats.trace.ops"}
IMPORTER = {"io", "formats", "formats.common", "formats.operators", *TRACER}
PUBLIC_FORMATS = {"formats.bundle", "formats.common", "formats.onnx", "formats.state_dict"}
# A module belongs to the layer whose name is the longest start of its own. Top-level modules serve every layer.
MAY_USE = {
    "ir": set(),
    "io": set(),
    "backends": {"ir"},
    "formats.common": {"ir"},
    "formats.trace": {"ir", "formats.trace.fuse"},
    "formats.trace.fuse": {"ir", "formats.trace"},
    "formats.trace.ops": TRACER,
    "formats.operators": TRACER,
    "formats.graph": IMPORTER,
    "formats.onnx": {"formats.graph", *IMPORTER},
    "formats.tflite": {"formats.graph", *IMPORTER},
    "formats.keras.files": {"io", "formats", "formats.common"},
    "formats.keras": {"formats.keras.files", *IMPORTER},
    "formats.bundle": {"ir", "io", "formats.common"},
    "formats.state_dict": {"ir", "io", "formats", "formats.common", "formats.bundle"},
    "formats.json": {"ir", "io", "formats.common", "formats.state_dict"},
    "formats": {"ir", "io", "formats.state_dict"},
    "runtime": CORE | PUBLIC_FORMATS,
    "pytorch": {"runtime", "formats.graph", *CORE, *PUBLIC_FORMATS},
    "onnxruntime": {"runtime", "formats.graph", *TRACER, *CORE, *PUBLIC_FORMATS},
    "keras": {"runtime", *CORE},
    "batch": {"runtime", "formats.bundle", *CORE},
    "cli": {"runtime", "batch", "formats.bundle", "formats.common", *CORE},
}
FILES = {
    ".".join(("lstmext", *path.relative_to(root).with_suffix("").parts)).removesuffix(".__init__"): path
    for root, folder in ((PACKAGE, "*"), (Path(lstmext.cli.__file__).parents[1], "cli"))
    for path in root.glob(f"{folder}/**/*.py")
}


def layer_of(module):
    return max((layer for layer in MAY_USE if f"{module}.".startswith(f"lstmext.{layer}.")), key=len, default=None)


def imported_by(module):
    """Even those inside a function, or for the type checker alone."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from [name for name in (f"{source}.{alias.name}", source) if name in FILES][:1]


@pytest.mark.parametrize("layer", MAY_USE)
def test_a_layer_imports_only_those_below_it(layer):
    own = [module for module in FILES if layer_of(module) == layer]
    assert own and {layer_of(name) for module in own for name in imported_by(module)} <= {layer, *MAY_USE[layer]}


def test_every_folder_is_in_a_layer_and_is_small():
    assert {module for module in FILES if not layer_of(module)} == {"lstmext.cpu", "lstmext.cpu.engine"}  # for pickles
    assert max(Counter(path.parent for path in FILES.values()).values()) <= 20


def test_no_two_types_have_one_name():
    names = Counter()
    for path in (*FILES.values(), *PACKAGE.glob("*.py")):
        for node in ast.parse(path.read_text("utf-8")).body:
            name = getattr(node.targets[0], "id", "") if isinstance(node, ast.Assign) else ""
            names[node.name if isinstance(node, ast.ClassDef) else name] += 1
    assert not [name for name, count in names.items() if count > 1 and re.match("_?[A-Z][a-z]", name)]


def test_a_back_end_knows_no_spec():
    used = {name for module in FILES if module.startswith("lstmext.backends") for name in imported_by(module)}
    assert not used & {"lstmext.ir.spec", "lstmext.ir.lowering", "lstmext.ir.checks"}


def test_there_is_no_circle():
    TopologicalSorter({module: set(imported_by(module)) for module in FILES}).prepare()


def test_the_wheel_has_every_package():
    listed = re.findall(
        r'^    "(lstmext[\w.]*)",$', (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"), re.M
    )
    assert {module for module, path in FILES.items() if path.name == "__init__.py"} <= set(listed)


def test_the_extras_ask_for_releases_that_are_safe_and_work():
    assert {"torch>=2.10", "pyopencl>=2024.3"} <= {line.partition(";")[0] for line in metadata.requires("lstmext")}


def test_a_clone_that_is_not_built_says_so(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "lstmext", ignore=shutil.ignore_patterns("*.so", "*.pyd", "__pycache__"))
    command = [sys.executable, "-S", "-c", "import lstmext; lstmext.load"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert f"imported from {tmp_path / 'lstmext'}, which is not built" in ended.stderr
