#!/usr/bin/env bash
# usage: worker.sh HOST:PORT MACHINES SERVERS ID COMMAND...
# Run this once on each machine, with ID counting from 0. HOST:PORT is the scheduler's.
# COMMAND runs once for each entry of NVIDIA_VISIBLE_DEVICES, or else BYTEPS_LOCAL_SIZE times.
# All hosts need the same BPSCOMPRESS_SECRET, or else the same file ~/.bpscompress-secret.
set -euo pipefail
# shellcheck source=scripts/_cluster.sh
source "$(dirname "$0")/_cluster.sh"
[[ $# -ge 5 ]] || usage
describe_job "$@"
DMLC_ROLE=worker DMLC_WORKER_ID=$4 exec bpslaunch "${@:5}"
