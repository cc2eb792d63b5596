"""Reads small safetensors files into numpy, for the driver, which has no torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import safetensors

from bedplate.plugin import ModelError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def read_arrays(path: Path) -> dict[str, NDArray[np.float32] | None]:
    """Return a file's tensors in float32, and None for one that is not F32, F16 or BF16."""
    try:
        stored = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error}. Check its permissions.") from error
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"{path} is truncated or damaged ({error}). Download it again; "
            "in a git clone, run `git lfs pull`."
        ) from error
    return {
        name: as_floats(each["data"], each["dtype"]).reshape(each["shape"])
        if each["dtype"] in ("F32", "F16", "BF16")
        else None
        for name, each in stored
    }


def as_floats(data: bytes, dtype: str) -> NDArray[np.float32]:
    import numpy as np  # A worker must set its environment first.

    if dtype == "BF16":  # numpy lacks it, but it is the upper half of a float32.
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, "<f2" if dtype == "F16" else "<f4").astype(np.float32)
