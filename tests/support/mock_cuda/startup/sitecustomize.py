"""Python imports this at start-up where its folder is on PYTHONPATH."""

import tests.support.mock_cuda.hook  # noqa: F401
