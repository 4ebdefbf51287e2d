#!/usr/bin/env bash
# Installs what the tests need, and runs them. Arguments go to pytest.
set -euo pipefail
# shellcheck source=scripts/_install.sh
source "$(dirname "$0")/_install.sh"
system_packages iproute2 openmpi-bin mpich dataset-fashion-mnist
install_extras dev
# Servers find a codec only by its entry point, so the example is installed as a user's would be.
python -c 'import ternary' 2>/dev/null || pip install --quiet --no-deps --editable examples/own_codec
# The tests start thousands of processes, whose idle threads would spin.
export OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive
exec pytest --numprocesses 2 --dist loadgroup "$@"
