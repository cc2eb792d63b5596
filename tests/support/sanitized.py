"""A pytest plugin for `make sanitize`: its build of the kernels, on memory that it can watch."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import torch  # noqa: F401 (before the kernels, as in the plugin)

import bedplate_cpu

(_library,) = (Path(__file__).parents[2] / "build/sanitized/bedplate_cpu").glob("_native.*.so")
_spec = importlib.util.spec_from_file_location("bedplate_cpu._native", _library)
bedplate_cpu._native = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(bedplate_cpu._native)

_pages = importlib.import_module("bedplate_cpu.pages")
_pages.map_pages = lambda size_bytes, purpose: np.zeros(size_bytes, np.uint8)
_pages.Slabs.take = lambda self, size_bytes: np.zeros(size_bytes, np.uint8)
