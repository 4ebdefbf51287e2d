# shellcheck shell=bash
# Sourced by scheduler.sh, server.sh and worker.sh: turns their arguments into BytePS's variables.

usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

describe_job() {
  [[ $# -ge 3 && $1 == *:* ]] || usage
  export DMLC_PS_ROOT_URI=${1%:*} DMLC_PS_ROOT_PORT=${1##*:} DMLC_NUM_WORKER=$2 DMLC_NUM_SERVER=$3
  # Without this, a single machine would ignore the scheduler that was started for it.
  export BYTEPS_FORCE_DISTRIBUTED=1
  if ! command -v bpslaunch >/dev/null; then
    PATH=$(cd "$(dirname "$0")/.." && pwd)/.venv/bin:$PATH
  fi
  if ! command -v bpslaunch >/dev/null; then
    echo "bpslaunch is not on the PATH; install bpscompress on this host first" >&2
    exit 2
  fi
}
