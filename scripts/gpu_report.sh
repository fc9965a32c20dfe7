#!/usr/bin/env bash
# Tests and measures this machine's GPU, and prints a report to paste into a bug report. See --help.
# With --quick nothing is installed or downloaded: it uses the active Python, or that of .venv.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
if [[ " $* " != *" --quick "* ]]; then
    find_python dev
else
    PYTHON="$(command -v python || command -v python3)"
    if [[ -x "$ROOT/.venv/bin/python" ]] && ! has_requirements "$PYTHON" ""; then
        PYTHON="$ROOT/.venv/bin/python"
    fi
    export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"
fi
exec "$PYTHON" "$ROOT/scripts/gpu_report.py" "$@"
