#!/usr/bin/env bash
# Installs what the tests need, and runs them. Arguments go to pytest.
set -euo pipefail
# shellcheck source=scripts/_install.sh
source "$(dirname "$0")/_install.sh"
system_packages iproute2 dataset-fashion-mnist
install_extras mxnet,dev
exec pytest --numprocesses 2 "$@"
