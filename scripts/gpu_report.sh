#!/usr/bin/env bash
# Runs the tests and the benchmark on this machine's GPUs, and prints a report to paste into a bug report.
# Arguments go to pytest: --full adds the slow tests.
set -uo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
find_python dev
cd "$ROOT" || exit

if ! "$PYTHON" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "error: torch sees no GPU here. For a CPU, run scripts/test.sh and scripts/benchmark.py." >&2
    exit 2
fi
status=0
echo '```'
git describe --always --dirty 2>/dev/null
nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader
"$PYTHON" -c 'import torch; print("torch", torch.__version__, "CUDA", torch.version.cuda, "NCCL", torch.cuda.nccl.version())'
"$PYTHON" -m pytest --quiet --tb=line "$@" | tail -n 60 || status=1
"$PYTHON" scripts/benchmark.py 2>&1 || status=1
echo '```'
exit "$status"
