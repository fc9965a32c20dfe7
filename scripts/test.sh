#!/usr/bin/env bash
# Lint, types and tests. --full adds the slow tests; other arguments go to pytest (-n 0 for one process).
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
find_python dev
cd "$ROOT"
unset PYTHONDONTWRITEBYTECODE # or each of the hundreds of processes would compile the package again

"$PYTHON" -m ruff check .
"$PYTHON" -m ruff format --check .
"$PYTHON" -m mypy
"$PYTHON" -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'
"$PYTHON" -m pytest -n 2 "$@"

if [[ " $* " == *" --full "* ]]; then
    if reason="$("$PYTHON" -m tests.support.mock_cuda true 2>&1)"; then
        echo "The one-rank tests again, on the mock CUDA device"
        "$PYTHON" -m tests.support.mock_cuda "$PYTHON" -m pytest -n 2 --one-rank "$@"
    else
        echo "Skipping the run on the mock CUDA device. $reason"
    fi
fi
