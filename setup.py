"""Builds the kernels. Everything else about the package is in pyproject.toml."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The buffer protocol joined the stable ABI in 3.11, so one wheel serves every later Python.
STABLE_ABI = sys.version_info >= (3, 11)
# Contraction into FMA would make the bits depend on the processor.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-fast-math"]
CUDA = "bpscompress.compression._cuda"
FORCED = os.environ.get("BPSCOMPRESS_CUDA", "").strip()
if FORCED not in ("", "0", "1"):
    sys.exit(f"BPSCOMPRESS_CUDA must be 0 or 1, not {FORCED!r}")


def output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout.decode()


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else []
    nvcc = next(filter(None, map(shutil.which, [*places, "nvcc", "/usr/local/cuda/bin/nvcc"])), "")
    if not nvcc:
        raise LookupError("there is no nvcc in CUDA_HOME or on the PATH")
    release = re.search(r"release (\d+)\.(\d+)", output(nvcc, "--version"))
    if not release or (int(release[1]), int(release[2])) < (11, 7):
        raise LookupError(f"{nvcc} is older than CUDA 11.7")
    return nvcc


def targets(nvcc: str) -> list[str]:
    """Code for a generation's first device runs on all of it. PTX serves those yet to come."""
    chosen = re.findall(r"\d+", os.environ.get("BPSCOMPRESS_CUDA_ARCHS", "").replace(".", ""))
    known = [*map(int, re.findall(r"compute_(\d+)\b", output(nvcc, "--list-gpu-arch")))]
    firsts = {arch // 10: arch for arch in sorted(known, reverse=True) if arch >= 60}
    archs = sorted({min(int(arch), max(known)) for arch in chosen} or firsts.values())
    code = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    return [*code, f"-gencode=arch=compute_{archs[-1]},code=compute_{archs[-1]}"]


class Build(build_ext):
    def build_extensions(self) -> None:
        with ThreadPoolExecutor() as pool:  # nvcc runs beside the host's compiler
            if (last := self.extensions[-1]).name == CUDA:
                self.nvcc = pool.submit(self.compile_cuda, last)
            super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        if extension.name != CUDA:
            super().build_extension(extension)
            return
        try:
            self.nvcc.result()
            super().build_extension(extension)
        except Exception as error:
            if FORCED:
                sys.exit(f"BPSCOMPRESS_CUDA is 1, but the CUDA kernels cannot be built: {error}")
            print(f"Leaving out the CUDA kernels: {error}", file=sys.stderr)
            self.extensions = [each for each in self.extensions if each is not extension]

    def compile_cuda(self, extension: Extension) -> None:
        nvcc, target = find_nvcc(), f"{self.build_temp}/queue.o"
        os.makedirs(self.build_temp, exist_ok=True)
        flags = ["-std=c++17", "--fmad=false", "--threads=0", "-Xfatbin=-compress-all"]
        host = "-Xcompiler=" + ",".join(["-fPIC", "-fvisibility=hidden", *FLAGS])
        command = [nvcc, *flags, host, *targets(nvcc), "-c", "csrc/cuda/queue.cu", "-o", target]
        subprocess.run(command, check=True)
        # nvcc may be a wrapper, so only it knows where its libraries are.
        libraries = re.findall(r'"?-L([^"\s]+)', output(nvcc, "--dryrun", target))
        extension.library_dirs += [path for path in libraries if not path.endswith("stubs")]
        extension.extra_objects.append(target)

    def run(self) -> None:
        """Also leaves the extensions in the checkout, which hides the installed package from a
        Python started there."""
        super().run()
        for extension in self.extensions:
            with contextlib.suppress(OSError):
                target = self.get_ext_filename(extension.name)
                shutil.copy(self.get_ext_fullpath(extension.name), target + ".new")
                shutil.move(target + ".new", target)  # running processes keep the old file
        if all(extension.name != CUDA for extension in self.extensions):
            for folder in (".", self.build_lib):  # an earlier build's would not match this one
                for stale in Path(folder).glob("bpscompress/compression/_cuda.*.so"):
                    stale.unlink()


def extension(name: str, sources: list[str], **options: list[str]) -> Extension:
    return Extension(
        name,
        sources=[name.replace(".", "/") + ".pyx", *sources],
        depends=sorted(glob("csrc/*.h") + glob("csrc/cuda/*")),
        include_dirs=["csrc"],
        language="c++",
        extra_compile_args=["-std=c++17", *FLAGS],
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
        py_limited_api=STABLE_ABI,
        **options,
    )


extensions = [extension("bpscompress.compression._kernels", sorted(glob("csrc/*.cc")))]
if FORCED != "0":
    extensions.append(
        extension(
            CUDA,
            ["csrc/elias_fano.cc", "csrc/parse.cc"],
            libraries=["cudart_static", "dl", "pthread", "rt"],
            extra_link_args=["-Wl,--exclude-libs,ALL"],  # a framework has a runtime of its own
        )
    )

setup(
    ext_modules=cythonize(extensions, build_dir="build"),
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
