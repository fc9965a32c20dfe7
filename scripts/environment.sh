# shellcheck shell=bash
# Sourced by run_train.sh and scripts/test.sh. `find_python [EXTRA]` sets PYTHON to an interpreter that has
# the project's requirements: the active one if it does, otherwise that of .venv, installed as needed.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

has_requirements() {
    "$1" "$ROOT/scripts/has_requirements.py" "$2" 2>/dev/null
}

find_python() {
    local extra="${1:-}" venv="$ROOT/.venv" active
    active="$(command -v python || command -v python3 || true)"
    # pip can be killed between two files of a package, so only this mark says that an install ended.
    local unfinished="$venv/.installing"
    export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"
    while [[ -s "$unfinished" && "$(<"$unfinished")" != "$$" ]] && kill -0 "$(<"$unfinished")" 2>/dev/null; do
        echo "Waiting for process $(<"$unfinished"), which is installing into $venv" >&2
        sleep 10
    done
    for PYTHON in "$active" "$venv/bin/python"; do
        [[ "$PYTHON" == "$venv"/* && -e "$unfinished" ]] && continue
        [[ -x "$PYTHON" ]] && has_requirements "$PYTHON" "$extra" && return
    done

    local base
    for base in "$active" $(type -aP python3 python3.13 python3.12 python3.11 python3.10) ""; do
        [[ "$base" != "$venv"/* ]] && "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null && break
    done
    if [[ -z "$base" ]]; then
        echo "error: Python 3.10 or later is needed, and none was found on the PATH." >&2
        exit 2
    fi
    echo "Installing into $venv (once; it takes a few minutes)" >&2
    # Only an environment that this script made is ever removed.
    if [[ ! -e "$venv" || (-e "$unfinished" && -e "$venv/.made-by-torchtitan") ]]; then
        rm -rf "$venv"
        mkdir "$venv" && touch "$venv/.made-by-torchtitan" && echo $$ >"$unfinished"
        "$base" -m venv "$venv"
    elif ! "$PYTHON" -m pip --version >/dev/null 2>&1 && ! "$PYTHON" -m ensurepip >/dev/null; then
        echo "error: $venv has no working Python with pip. Remove it, or activate another environment." >&2
        exit 2
    fi
    echo $$ >"$unfinished"
    local log="$venv/install.log"
    if ! "$PYTHON" -m pip install --constraint "$ROOT/constraints.txt" --editable "${ROOT}[${extra:-plot}]" >"$log" 2>&1; then
        tail -n 20 "$log" >&2
        echo "error: The install failed; see $log. Run the same command to try again." >&2
        exit 1
    fi
    rm "$unfinished"
}
