"""`lstmext` and its smaller commands."""

import platform
import shlex
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

import lstmext
from lstmext import ModelError
from lstmext.backends import choose_backend, cpu
from lstmext.backends.cpu import threads
from lstmext.errors import printable
from lstmext.formats import bundle
from lstmext.formats.common.selection import SelectNeeded, foremost
from lstmext.ir.quantising import has_quantised_matrices, with_precision
from lstmext.ir.spec import Spec
from lstmext.ir.summary import describe_spec
from lstmext.options import options_of
from lstmext.runtime.precisions import Request, choose_precision
from lstmext.runtime.scaling import with_scaling

from . import flags
from .bench import bench
from .common import Command, echo, note, refuse_to_replace
from .compare import compare
from .run import run
from .settings import ModelFile, Scalers, take

MOST_PARTS_SHOWN = 14  # with the lines around them, these fill a screen of 24


@click.group(commands=[run, bench, compare], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(lstmext.__version__, message="lstmext %(version)s")
def main() -> None:
    """Run trained LSTMs without the framework that made them.

    \b
    Example:
      lstmext run weights.npz input.npy -o y.npy
    """


@main.command(cls=Command)
@flags.model_argument
@flags.file_options
@flags.precision_option
@click.option("--all", "everything", is_flag=True, help="List every part of a large file that needs --select.")
def inspect(everything: bool, **given: Any) -> None:
    """Show a model's stages, sizes and options.

    \b
    Example:
      lstmext inspect weights.npz
    """
    model_file = take(ModelFile, given)
    try:
        echo(describe_spec(_in_precision(model_file.read_spec(), model_file.precision)))
    except SelectNeeded as error:
        for line in _contents(model_file.path, error, everything):
            echo(line)


def _contents(model_path: Path, error: SelectNeeded, everything: bool) -> Iterator[str]:
    yield f"{model_path} can't be run whole: {error.reason}."
    if error.first_advice:
        yield f"{error.first_advice}."
    yield "\nIt holds:"
    shown = error.parts if everything else foremost(error.parts, max(MOST_PARTS_SHOWN - len(error.notes), 6))
    width = max(map(len, shown))
    for name, kind in shown.items():
        yield f"  {name:{width}}  {kind}"
    if others := len(error.parts) - len(shown):
        yield f"  and {others} more, which --all lists"
    yield f"\n{'The likely chain' if error.notes else 'This runs'}: --select {shlex.quote(error.suggestion)}"
    yield from error.notes or [
        "To chain more parts, list them in order with commas; last, final and activations may be among them."
    ]
    if error.way_out:
        yield f"\n{error.way_out}"


@main.command(cls=Command)
@flags.model_argument
@click.argument("output", metavar="OUT.npz", type=click.Path(path_type=Path))
@flags.file_options
@flags.layout_option
@flags.precision_option
@flags.table_options
@flags.scaler_options
@flags.sound_options
def convert(output: Path, **given: Any) -> None:
    """Write a model as a bundle, which needs no extra to run, and keeps the scalers and options given here.

    \b
    Example:
      lstmext convert model.pt model.npz --select lstm,last,fc --batch-first
      lstmext convert model.onnx model.npz --target Load --scale-x s.json --scale-y s.json
    """
    if output.suffix.lower() != ".npz":
        raise click.BadParameter(f"{printable(output)} must end in .npz", param_hint="OUT.npz")
    model_file, scalers = take(ModelFile, given), take(Scalers, given)
    refuse_to_replace(output, [model_file.path, *scalers.paths])
    spec, precision = model_file.read_spec(), model_file.precision
    spec = replace(spec, options=options_of(given).over(spec.options))
    x, y = scalers.read()
    spec = _in_precision(with_scaling(spec, x, y, precision not in (None, "full")), precision)
    bundle.write(spec, output)
    if spec.precision and not has_quantised_matrices(spec):
        note(f"no matrix is large enough to gain by {spec.precision}, so the weights are still float32.")


def _in_precision(spec: Spec, precision: Request | None) -> Spec:
    return with_precision(spec, choose_precision(spec, "auto", precision))


@main.command(cls=Command)
@flags.model_argument
@click.option("-o", "--output", "folder", metavar="DIR", required=True, help="The folder for NAME.h and NAME.c.")
@click.option("--name", metavar="NAME", required=True, help="A C identifier, which begins every public name.")
@flags.file_options
@click.option(
    "--max-steps",
    type=flags.COUNT,
    default=1024,
    metavar="N",
    help="The longest sequence, for a model that looks ahead; by default, 1024. Fewer make any session smaller.",
)
@click.option("--target", type=click.Choice(["c", "js"]), default="c", help="js adds an ES module, for WebAssembly.")
@click.option("--weights-file", is_flag=True, help="Put the weights in NAME.weights, which the code loads at run time.")
@click.option("--weights-only", is_flag=True, help="Write only NAME.weights, for the code of a model of this shape.")
def codegen(folder: str, **given: Any) -> None:
    """Write a model as two C files that need nothing else.

    \b
    Example:
      lstmext codegen weights.npz -o src/ --name tracker
      lstmext codegen amp.nam -o web/ --name amp --target js
    """
    model = take(ModelFile, given)._replace(backend="simd").load()
    from lstmext.backends.codegen.javascript import build_command
    from lstmext.runtime.generating import generate

    paths, footprint = generate(model, folder, **given)
    for path in paths:
        echo(path)
    if given["target"] == "js":
        echo(f"Build it, in that folder, with: {build_command(given['name'])}", err=True)
    elif not given["weights_only"]:
        echo(footprint, err=True)


@main.command(cls=Command)
def info() -> None:
    """Show this machine's kernels, BLAS, threads and OpenCL devices."""
    from lstmext.backends.cpu import blas

    count = f"{min(threads.default_count(), threads.budget())} by default, on {threads.available_cores()} cores"
    facts = {
        "lstmext": lstmext.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}, NumPy {version('numpy')}",
        "kernels": f"{cpu.family()} (this CPU runs {', '.join(cpu.families())})",
        "integers": cpu.integer_set(),
        "backend": choose_backend("auto"),
        "blas": blas.describe(),
        "openmp": "yes" if cpu.has_openmp() else "no: each call uses one thread",
        "threads": count if cpu.has_openmp() else f"1 for each call, on {threads.available_cores()} cores",
    }
    for name, fact in facts.items():
        click.echo(f"{name:8} {fact}")
    for line in _opencl_devices():
        click.echo(f"opencl   {line}")


def _opencl_devices() -> list[str]:
    try:
        choose_backend("opencl")
    except ModelError as error:
        return [str(error)]
    from lstmext.backends.opencl.discovery import describe_devices

    return describe_devices()
