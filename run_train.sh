#!/usr/bin/env bash
# Trains on this machine. Arguments are configuration flags; see ./run_train.sh --help.
#   CONFIG_FILE  the TOML file (default: train_configs/debug_model.toml)
#   NGPU         ranks to start (default: the visible GPUs, or 1; CPU ranks where there is no GPU)
#   LOG_RANK     ranks whose log is shown, joined by commas (default: 0)
#   COMM_MODE    fake_backend makes a dry run of one of NGPU ranks
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/scripts/environment.sh"
find_python

if [[ " $* " != *" --job.config"[_-]file[\ =]* ]]; then
    set -- --job.config_file "${CONFIG_FILE:-$ROOT/train_configs/debug_model.toml}" "$@"
fi
# glibc's thread cache pins scraps between freed tensors, which costs a CPU run up to a tenth more memory.
# Only the environment can turn it off.
command -v nvidia-smi >/dev/null || export GLIBC_TUNABLES="${GLIBC_TUNABLES-glibc.malloc.tcache_count=0}"
exec "$PYTHON" -m torchtitan launch ${COMM_MODE:+"--comm.mode=$COMM_MODE"} "$@"
