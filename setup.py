"""Builds the kernels. Everything else about the package is in pyproject.toml."""

import contextlib
import shutil
import sys
from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The buffer protocol joined the stable ABI in 3.11, so one wheel serves every later Python.
STABLE_ABI = sys.version_info >= (3, 11)


class BuildBesideSource(build_ext):
    """Also leaves the extension in the checkout, which hides the installed package from a
    Python started there."""

    def run(self) -> None:
        super().run()
        for extension in self.extensions:
            with contextlib.suppress(OSError):
                target = self.get_ext_filename(extension.name)
                shutil.copy(self.get_ext_fullpath(extension.name), target + ".new")
                shutil.move(target + ".new", target)  # running processes keep the old file


kernels = Extension(
    "bpscompress.compression._kernels",
    sources=["bpscompress/compression/_kernels.pyx", *sorted(glob("csrc/*.cc"))],
    depends=sorted(glob("csrc/*.h")),
    include_dirs=["csrc"],
    language="c++",
    # Contraction into FMA would make the bits depend on the processor.
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-fast-math"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
    py_limited_api=STABLE_ABI,
)

setup(
    ext_modules=cythonize([kernels], build_dir="build"),
    cmdclass={"build_ext": BuildBesideSource},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
