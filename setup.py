"""Builds the C engine and its Cython bridge. Everything else is in pyproject.toml."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

# Contraction would let the compiler round one tile differently from another.
C_FLAGS = ["-std=gnu11", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
# On Windows, GCC spills wide vectors to a stack that it does not align, so no move may need alignment.
WINDOWS_FLAGS = ["-DMS_WIN64", "-Wa,-muse-unaligned-vector-move"]
WINDOWS_LINK_FLAGS = ["-static", "-s"]  # OpenMP's runtime goes inside, so no other DLL is needed.
OPENMP_PROBE = "#include <omp.h>\nint main(void) { return omp_get_max_threads() < 1; }\n"


class BuildEngine(build_ext):  # type: ignore[misc]
    """Compiles the engine's files side by side, with OpenMP where the compiler has it, unless LSTMEXT_OPENMP=0."""

    def initialize_options(self) -> None:
        super().initialize_options()
        if os.name == "nt":  # The kernels use GCC's vector extensions, which MSVC lacks.
            self.compiler: Any = "mingw32"

    def build_extensions(self) -> None:
        openmp = ["-fopenmp"] if os.environ.get("LSTMEXT_OPENMP") != "0" and self.compiler_has_openmp() else []
        for_windows = self.get_ext_filename(engine.name).endswith(".pyd")  # This is also so in a cross build.
        c_flags = C_FLAGS + WINDOWS_FLAGS * for_windows

        def compile_one(source: Path) -> str:
            flags = c_flags + openmp if source.parent.name == "threads" else c_flags
            (made,) = self.compiler.compile([str(source)], self.build_temp, None, ["src_c"], extra_postargs=flags)
            return str(made)

        (bridge,) = (extension for extension in self.extensions if extension.name == engine.name)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            bridge.extra_objects = list(pool.map(compile_one, sorted(Path("src_c").rglob("*.c"))))
        bridge.extra_compile_args, bridge.extra_link_args = c_flags, openmp + WINDOWS_LINK_FLAGS * for_windows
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
)
extensions = cythonize([engine], build_dir="build/cython")
setup(ext_modules=extensions, cmdclass={"build_ext": BuildEngine})
