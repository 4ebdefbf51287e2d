#!/usr/bin/env bash
# Installs what the tests need, and runs them. Arguments go to pytest.
#   scripts/test.sh                   the quick tier, which covers every feature
#   scripts/test.sh tests/core        only the kernels and the engine
#   scripts/test.sh --slow mpi,fuzz   also these groups of slow tests (see tests/slow_groups.py)
#   scripts/test.sh --all             everything
set -euo pipefail
# shellcheck source=scripts/_install.sh
source "$(dirname "$0")/_install.sh"
system_packages iproute2 dataset-fashion-mnist dict-gcide
# MPI is needed for all slow tests, for its own group, or for a test of mpirun that is named.
needs_mpi=' --all | -m ?slow |[ ,=]mpi[ ,]|mpirun'
[[ ! " $* " =~ $needs_mpi ]] || system_packages openmpi-bin mpich
needs_arm=' --all | -m ?slow |[ ,=/]arm[ ,/]'
[[ ! " $* " =~ $needs_arm || $(uname -m) != x86_64 ]] ||
  system_packages g++-aarch64-linux-gnu qemu-user
install_extras dev
# Servers find a codec only by its entry point, so the example is installed as a user's would be.
python -c 'import ternary' 2>/dev/null || pip install --quiet --no-deps --editable examples/own_codec
# The tests start thousands of processes, whose idle threads would spin.
export OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive
exec pytest --numprocesses 2 --dist loadgroup "$@"
