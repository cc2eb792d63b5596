"""What `llama-quantize SOURCE TARGET TYPE` does, without building it. Runs beside the binding."""

from __future__ import annotations

import ctypes
import os
import sys

import llama_cpp


def main() -> None:
    source, target, weights = sys.argv[1:]
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{weights}")
    paths = os.fsencode(source), os.fsencode(target)
    raise SystemExit(llama_cpp.llama_model_quantize(*paths, ctypes.byref(params)))


if __name__ == "__main__":
    main()
