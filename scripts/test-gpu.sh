#!/usr/bin/env bash
# On a host with a GPU and nvcc: builds the kernels, tests them, and measures them.
# It uses the Python in PYTHON, or python3, which must have CuPy or PyTorch with CUDA.
# What else it needs goes into .venv-gpu. Arguments go to `bench kernels`.
set -euo pipefail
# shellcheck source=scripts/_install.sh
source "$(dirname "$0")/_install.sh"
python=${PYTHON:-python3}
nvidia-smi --list-gpus

[[ -x .venv-gpu/bin/python ]] || "$python" -m venv .venv-gpu
export PATH=$PWD/.venv-gpu/bin:$PATH
# Unlike --system-site-packages, this also reaches the packages of another virtual environment.
site='import site; print(*site.getsitepackages(), sep="\n")'
"$python" -c "$site" >"$(python -c "$site" | head -1)/outer.pth"

BPSCOMPRESS_CUDA=1 BPSCOMPRESS_CUDA_ARCHS=$(own_architectures) pip install --quiet --editable ".[test]"
python -c 'import ternary' 2>/dev/null || pip install --quiet --no-deps --editable examples/own_codec
# Without this the tests would only skip.
python -c 'import sys; from bpscompress.compression import cuda; sys.exit(cuda.why_off(0))'

python -m pytest -q -m cuda --numprocesses 4 tests/cuda tests/test_codecs.py

if command -v compute-sanitizer >/dev/null; then
  for tool in memcheck racecheck; do
    timeout 120 compute-sanitizer --tool "$tool" --error-exitcode 1 \
      python -m pytest -q tests/cuda/test_kernels.py -k 'each_kind_of_state and both'
  done
else
  echo "Left out compute-sanitizer: it is not on the PATH" >&2
fi

bpscompress bench kernels --device cuda --rounds 7 "$@"
