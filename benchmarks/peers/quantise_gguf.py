"""What `llama-quantize SOURCE TARGET TYPE` does, without building it. Runs beside the binding.

Further arguments are its `--tensor-type`s, such as `ffn_down=Q2_K`.
"""

from __future__ import annotations

import ctypes
import os
import sys

import llama_cpp


def main() -> None:
    source, target, weights, *forced = sys.argv[1:]
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(
        llama_cpp, f"LLAMA_FTYPE_{'ALL' if weights == 'F32' else 'MOSTLY'}_{weights}"
    )
    if forced:
        overrides = (llama_cpp.llama_model_tensor_override * (len(forced) + 1))()  # and a null
        for override, argument in zip(overrides, forced, strict=False):
            pattern, _, kind = argument.rpartition("=")
            override.pattern, override.type = (
                pattern.encode(),
                getattr(llama_cpp, f"GGML_TYPE_{kind}"),
            )
        params.tt_overrides = overrides
    paths = os.fsencode(source), os.fsencode(target)
    raise SystemExit(llama_cpp.llama_model_quantize(*paths, ctypes.byref(params)))


if __name__ == "__main__":
    main()
