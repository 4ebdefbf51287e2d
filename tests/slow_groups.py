"""The groups of slow tests, the sources that each one covers, and which of them CI runs.

Run as a program, this prints the groups that the latest commits call for, and gives the reasons on
standard error. A checkout does not know what has been tested before, so "latest" is generous: the
last 50 commits, and all that were made in the day before the newest. If CI_BASE names the last
commit that passed, only the commits after it count.
"""

import os
import re
import subprocess
import sys
from pathlib import Path, PurePosixPath

COMMITS, SECONDS = 50, 24 * 3600

# A source is a folder, which ends in a slash, or a pattern for files.
KERNELS = ["csrc/", "bpscompress/compression/"]
PROCESSES = ["bpscompress/cli/", "bpscompress/launch/"]
ENGINE = [
    "bpscompress/*.py",
    "bpscompress/checkpoint/",
    "bpscompress/compression/",
    "bpscompress/exchange/",
    "bpscompress/runtime/",
    "bpscompress/settings/",
    "bpscompress/transport/",
]
FRONT_END = [*ENGINE, "bpscompress/algorithms/", "bpscompress/frontend/", "examples/"]

GROUPS = {
    "emulation": [
        *KERNELS,
        "bpscompress/device/",
        "bpscompress/exchange/",
        "bpscompress/torch/",
        "bpscompress/bench/gpu_*.py",
        "tests/cuda/",
        "tests/emulation/",
        "tests/core/test_codecs.py",
    ],
    "arm": [*KERNELS, "tests/arm/"],
    "fuzz": [*KERNELS, *ENGINE, "fuzz/", "tests/core/"],
    "packaging": [
        *KERNELS,
        *PROCESSES,
        "bpscompress/*/__init__.py",
        "bpscompress/*/_import.py",
        "bpscompress/bench/",
        "docs/adding-a-codec.md",
        "docs/gluon.md",
        "MANIFEST.in",
    ],
    "mpi": [*ENGINE, *PROCESSES],
    "faults": [*ENGINE, *PROCESSES, "bpscompress/algorithms/", "tests/core/", "tests/processes/"],
    "pytorch": [
        *FRONT_END,
        "bpscompress/torch/",
        "tests/pytorch/",
        "docs/getting-started.md",
        "docs/adding-an-algorithm.md",
        "docs/local-steps.md",
        "docs/sites.md",
        "docs/horovod.md",
    ],
    "frameworks": [
        *FRONT_END,
        *PROCESSES,
        "bpscompress/accelerate/",
        "bpscompress/adapters/",
        "bpscompress/lightning/",
        "bpscompress/torch/",
        "bpscompress/transformers/",
        "tests/frameworks/",
        "benchmarks/trainer.py",
    ],
    "keras": [
        *FRONT_END,
        "bpscompress/keras/",
        "bpscompress/tensorflow/",
        "bpscompress/torch/",
        "tests/keras3/",
    ],
    "gluon": [*FRONT_END, "bpscompress/mxnet/", "tests/gluon/", "docs/gluon.md"],
    "bench": [*FRONT_END, *PROCESSES, "bpscompress/bench/", "benchmarks/", "tests/bench/"],
}
# These count for every group. The pattern stands for the helpers that the tests share.
SHARED = [".ci/", "pyproject.toml", "setup.py", "scripts/_install.sh", "scripts/test.sh"]
SHARED += ["tests/*.py", "tests/stored/"]


def matches(path, source):
    if source.endswith("/"):
        return path.startswith(source)
    return PurePosixPath("/", path).match(f"/{source}")


def affects(path, group):
    """Whether a file is one of the group's sources, or holds one of its tests."""
    if Path(path).match("test_*.py"):
        text = Path(path).read_text() if Path(path).exists() else ""
        has_its_tests = bool(re.search(rf'slow\(\s*"{group}"', text))
        return has_its_tests or any(matches(path, source) for source in GROUPS[group])
    return any(matches(path, source) for source in GROUPS[group] + SHARED)


def git(*arguments):
    return subprocess.run(["git", *arguments], capture_output=True, text=True, check=True).stdout


def latest_commits(base):
    if base:
        return git("rev-list", f"{base}..HEAD", "--").split()
    history = [line.split() for line in git("log", "--format=%H %ct").splitlines()]
    since = int(history[0][1]) - SECONDS
    return [
        commit
        for index, (commit, time) in enumerate(history)
        if index < COMMITS or int(time) >= since
    ]


def choose(base):
    """The groups to run in the checkout at the working directory, each with its reason."""
    try:
        if git("rev-parse", "--show-prefix").strip():
            return dict.fromkeys(GROUPS, "this folder has no history of its own")
        commits = latest_commits(base)
        if set(commits) & set(git("rev-list", "--max-parents=0", "HEAD").split()):
            return dict.fromkeys(GROUPS, "the history is too short to tell what is new")
        options = "-m", "-z", "--format=", "--name-only", "--no-renames"
        paths = git("show", *options, *commits).split("\0") if commits else []
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", str(error)).strip().partition("\n")[0]
        return dict.fromkeys(GROUPS, f"git cannot tell what is new ({cause})")
    reasons = {}
    for group in GROUPS:
        if touched := sorted(path for path in set(paths) if path and affects(path, group)):
            more = f" and {len(touched) - 1} more" if len(touched) > 1 else ""
            reasons[group] = f"the last {len(commits)} commits touched {touched[0]}{more}"
    return reasons


def main():
    reasons = choose(os.environ.get("CI_BASE"))
    for group in GROUPS:
        verdict = (
            f"runs: {reasons[group]}" if group in reasons else "is left out: nothing touched it"
        )
        print(f"The slow group {group} {verdict}.", file=sys.stderr)
    print(",".join(reasons))


if __name__ == "__main__":
    main()
