name: Multi-GPU suite

# Not on pull requests: a self-hosted runner must not run code from forks.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu

jobs:
  test:
    runs-on: [self-hosted, linux]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the tests run earlier releases from the history
      - name: Check that the runner has several GPUs
        run: test "$(nvidia-smi --list-gpus | wc -l)" -ge 2
      - run: scripts/test.sh --full
