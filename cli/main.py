"""`lstmext` and its smaller commands."""

import platform
from importlib.metadata import version
from pathlib import Path

import click

import lstmext
from lstmext import cpu
from lstmext.cpu import threads
from lstmext.model import read_spec
from lstmext.summary import describe_spec

from .common import Command, model_argument, select_option
from .run import run


@click.group(commands=[run], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(lstmext.__version__, message="lstmext %(version)s")
def main() -> None:
    """Run trained LSTMs without the framework that made them.

    \b
    Example:
      lstmext run weights.npz input.npy -o y.npy
    """


@main.command(cls=Command)
@model_argument
@select_option
def inspect(model_path: Path, select: str | None) -> None:
    """Show a model's stages, sizes and options.

    \b
    Example:
      lstmext inspect weights.npz
    """
    click.echo(describe_spec(read_spec(model_path, select)))


@main.command(cls=Command)
def info() -> None:
    """Show the kernels, BLAS and threads that this machine uses."""
    from lstmext.cpu import blas

    count = f"{min(threads.default_count(), threads.budget())} by default, on {threads.available_cores()} cores"
    facts = {
        "lstmext": lstmext.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}, NumPy {version('numpy')}",
        "kernels": f"{cpu.family()} (this CPU runs {', '.join(cpu.families())})",
        "backend": ", ".join(f"{cpu.choose_backend('auto', dtype)} for {dtype}" for dtype in ("float32", "float64")),
        "blas": blas.describe(),
        "openmp": "yes" if cpu.has_openmp() else "no: this build uses one thread",
        "threads": count if cpu.has_openmp() else "1",
    }
    for name, fact in facts.items():
        click.echo(f"{name:8} {fact}")
