"""Builds the C engine and its Cython bridge. Everything else is in pyproject.toml."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

# Contraction would let the compiler round one tile differently from another.
C_FLAGS = ["-std=gnu11", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
OPENMP_PROBE = "#include <omp.h>\nint main(void) { return omp_get_max_threads() < 1; }\n"


class BuildEngine(build_ext):  # type: ignore[misc]
    """Compiles the engine's files side by side, with OpenMP where the compiler has it, unless LSTMEXT_OPENMP=0."""

    def build_extensions(self) -> None:
        openmp = ["-fopenmp"] if os.environ.get("LSTMEXT_OPENMP") != "0" and self.compiler_has_openmp() else []

        def compile_one(source: Path) -> str:
            flags = C_FLAGS + openmp if source.parent.name == "threads" else C_FLAGS
            (made,) = self.compiler.compile([str(source)], self.build_temp, None, ["src_c"], extra_postargs=flags)
            return str(made)

        (bridge,) = (extension for extension in self.extensions if extension.name == engine.name)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            bridge.extra_objects = list(pool.map(compile_one, sorted(Path("src_c").rglob("*.c"))))
        bridge.extra_link_args = openmp
        self.force = True  # an earlier build may have had other flags
        self.parallel = True
        super().build_extensions()

    def compiler_has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(OPENMP_PROBE)
            try:
                objects = self.compiler.compile([str(source)], output_dir=folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", output_dir=folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                return False
        return True


engine = Extension(
    "lstmext.backends.cpu.engine",
    sources=["lstmext/backends/cpu/engine.pyx"],
    include_dirs=["src_c", numpy.get_include()],
    define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
    libraries=["m"],
    extra_compile_args=C_FLAGS,
)
extensions = cythonize([engine], build_dir="build/cython")
setup(ext_modules=extensions, cmdclass={"build_ext": BuildEngine})
