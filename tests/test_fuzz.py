"""A short run of the fuzzer, with a fixed seed."""

import re
import subprocess
import sys

import pytest

from jobs import ROOT


@pytest.mark.timeout(900)  # the sanitized build takes minutes
def test_damaged_input_is_accepted_or_refused_under_the_sanitizers():
    def fuzz(*options):
        command = [sys.executable, ROOT / "fuzz/run.py", *options]
        return subprocess.run(command, capture_output=True, text=True)

    assert "heap-buffer-overflow" in fuzz("--canary").stderr
    done = fuzz("--cases", "600")
    assert done.returncode == 0, done.stderr
    counts = [int(count) for count in re.findall(r"\d+", done.stdout)]
    assert len(counts) == 10
    assert min(counts) > 50
