#!/usr/bin/env bash
# usage: scheduler.sh HOST:PORT MACHINES SERVERS
# Run this once, on HOST. MACHINES is the number of hosts that run workers.
# All hosts need the same BPSCOMPRESS_SECRET, or else the same file ~/.bpscompress-secret.
set -euo pipefail
# shellcheck source=scripts/_cluster.sh
source "$(dirname "$0")/_cluster.sh"
[[ $# -eq 3 ]] || usage
describe_job "$@"
DMLC_ROLE=scheduler exec bpslaunch
