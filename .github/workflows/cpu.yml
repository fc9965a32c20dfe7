name: CPU suite

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "2.11.0" }
          - { python: "3.11", torch: "2.16.0" }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the tests run earlier releases from the history
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: Install
        env:
          TORCH: ${{ matrix.torch }}
        run: |
          grep -Ev '^(torch|triton)==' constraints.txt > "$RUNNER_TEMP/constraints.txt"
          pip install --constraint "$RUNNER_TEMP/constraints.txt" "torch==$TORCH" --editable '.[dev]'
      # Types are checked against the pinned torch only, by scripts/test.sh.
      - run: ruff check . && lint-imports && pytest -n 2
