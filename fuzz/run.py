"""Fuzzes the decoders and the message parsers, with the kernels under AddressSanitizer and UBSan.

    python fuzz/run.py --cases 100000 --seed 1

It needs g++ and Cython, and keeps its build in build/sanitized. A failure prints its seed and case.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYX = ROOT / "bpscompress/compression/_kernels.pyx"
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
FLAGS = ["-std=c++17", "-Og", "-g1", "-fPIC", "-ffp-contract=off", *SANITIZERS]


def build() -> Path:
    inputs = [Path(__file__), PYX, PYX.with_name("_native.pxd"), *sorted(ROOT.glob("csrc/*.*"))]
    digest = hashlib.sha256(sys.version.encode() + b"".join(map(Path.read_bytes, inputs)))
    folder = ROOT / "build/sanitized"
    library = folder / f"{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    glue = folder / "_kernels.cc"
    subprocess.run([sys.executable, "-m", "cython", "--cplus", PYX, "-o", glue], check=True)

    def compile_one(source: Path) -> Path:
        target = folder / f"{source.stem}.o"
        includes = [f"-I{ROOT / 'csrc'}", f"-I{sysconfig.get_path('include')}"]
        subprocess.run(["g++", *FLAGS, *includes, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, [*sorted(ROOT.glob("csrc/*.cc")), glue]))
    subprocess.run(["g++", "-shared", *SANITIZERS, *objects, "-o", library], check=True)
    return library


def runtime(name: str) -> str:
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=1000, help="for each target; default: 1000")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the case to begin at")
    parser.add_argument("--canary", action="store_true", help="overrun a buffer, to see it caught")
    args = parser.parse_args()
    env = os.environ | {
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "PYTHONMALLOC": "malloc",  # so that each buffer is an allocation of its own
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    progress = ROOT / f"build/sanitized/case-{os.getpid()}"
    task = [build(), progress, args.seed, args.first, -1 if args.canary else args.cases]
    done = subprocess.run([sys.executable, ROOT / "fuzz/targets.py", *map(str, task)], env=env)
    if done.returncode and progress.exists():
        print(f"To repeat it: --seed {args.seed} --first {progress.read_text()}", file=sys.stderr)
    progress.unlink(missing_ok=True)
    return 1 if done.returncode else 0


if __name__ == "__main__":
    sys.exit(main())
