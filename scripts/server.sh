#!/usr/bin/env bash
# usage: server.sh HOST:PORT MACHINES SERVERS
# Run this SERVERS times, on any hosts. HOST:PORT is the scheduler's.
# All hosts need the same BPSCOMPRESS_SECRET, or else the same file ~/.bpscompress-secret.
set -euo pipefail
# shellcheck source=scripts/_cluster.sh
source "$(dirname "$0")/_cluster.sh"
[[ $# -eq 3 ]] || usage
describe_job "$@"
DMLC_ROLE=server exec bpslaunch
