"""Runs a command with the CUDA kernels emulated on the CPU, under AddressSanitizer and UBSan.

    python tests/emulation/run.py pytest -m cuda

It needs g++ and Cython, and keeps its build in build/emulated.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PYX = ROOT / "bpscompress/compression/_cuda.pyx"
FOLDER = ROOT / "build/emulated"
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
FLAGS = ["-std=c++17", "-O1", "-g1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
INCLUDES = [f"-I{path}" for path in (HERE, ROOT / "csrc", sysconfig.get_path("include"))]


def compiled(source):
    target = FOLDER / f"{source.stem}.o"
    # The sanitizers cannot follow a change of stacks, and need not see one.
    options = ["-fcf-protection=none"] if source.stem == "fibers" else SANITIZERS
    subprocess.run(
        ["g++", *FLAGS, *options, *INCLUDES, "-xc++", "-c", source, "-o", target], check=True
    )
    return target


def build():
    inputs = [PYX, PYX.with_name("_native.pxd"), *ROOT.glob("csrc/**/*.*"), *HERE.glob("*.*")]
    contents = b"".join(map(Path.read_bytes, sorted(inputs)))
    extension = FOLDER / f"{hashlib.sha256(sys.version.encode() + contents).hexdigest()[:16]}.so"
    if extension.exists():
        return extension
    glue, driver = FOLDER / "_cuda.cc", FOLDER / "libcuda.so.1"
    subprocess.run([sys.executable, "-m", "cython", "--cplus", PYX, "-o", glue], check=True)
    ours = [ROOT / "csrc" / name for name in ("cuda/queue.cu", "parse.cc", "elias_fano.cc")]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, [*ours, glue, HERE / "device.cc", HERE / "fibers.cc"]))
    link = ["g++", "-shared", *SANITIZERS]
    subprocess.run([*link, *objects[-2:], f"-Wl,-soname,{driver.name}", "-o", driver], check=True)
    subprocess.run([*link, *objects[:-2], driver, "-o", extension], check=True)
    return extension


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        extension = build()
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    for name, folder in (("PYTHONPATH", HERE), ("LD_LIBRARY_PATH", FOLDER)):
        os.environ[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
    os.environ.update(
        EMULATED_CUDA=str(extension),
        LD_PRELOAD=" ".join(runtimes),
        # Python frees little at exit, and a trace of each allocation would take most of the run.
        ASAN_OPTIONS="detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
    )
    os.execvp(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
