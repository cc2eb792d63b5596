"""A pytest plugin that takes the kernels from the folder that `KERNELS_BUILD` names."""

import importlib.util
import os
import sys
from pathlib import Path

import torch  # noqa: F401 (before the kernels, as in the plugin)

import bedplate_cpu

(_library,) = Path(os.environ["KERNELS_BUILD"]).glob("_native.*.so")
_spec = importlib.util.spec_from_file_location("bedplate_cpu._native", _library)
bedplate_cpu._native = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(bedplate_cpu._native)
