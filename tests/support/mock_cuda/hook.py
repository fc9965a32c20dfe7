"""Importing this makes a later `import torch` install the mock device. A program without torch starts as before."""

import ctypes
import importlib
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from tests.support import mock_cuda


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        ctypes.CDLL(str(mock_cuda.library()), mode=ctypes.RTLD_GLOBAL)  # torch looks for CUDA once, as it starts
        super().exec_module(module)
        importlib.import_module(f"{mock_cuda.__name__}.device")


class TorchFinder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            spec.loader = TorchLoader(name, spec.origin)
        return spec


if "torch" in sys.modules:
    raise ImportError("The mock CUDA device must be installed before torch is imported.")
sys.meta_path.insert(0, TorchFinder())
