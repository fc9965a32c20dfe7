"""`python -m tests.support.mock_cuda COMMAND...` runs a command whose Python processes all have the mock device."""

import os
import sys

from tests.support import mock_cuda

try:
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | mock_cuda.environment())
except mock_cuda.Unavailable as reason:
    sys.exit(f"error: {reason}")
