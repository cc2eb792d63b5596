"""Gets a model's spec from the survey, which runs in a child where torch must not be imported."""

from __future__ import annotations

import gc
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from bedplate.modeling import Fields
from bedplate.plugin import BedplateError, ModelError
from bedplate_transformers.blueprint import FallbackSpec, Way
from bedplate_transformers.sizes import check_counts

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from bedplate_transformers.describing import answer_parent; answer_parent()"
)
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_CHILD_VARIABLES = {_AUTOLOAD: "0", "HF_HUB_OFFLINE": "1"}
_NUM_REMEMBERED = 8
# The implementations can name kernels on the hub. The others change what a forward pass returns,
# or describe files that the core has already decoded.
_IGNORED_KEYS = {
    *("attn_implementation", "attn_implementation_internal", "fusion_config"),
    *("experts_implementation", "experts_implementation_internal", "quantization_config"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
}

_surveyed: dict[tuple[str, Way], FallbackSpec | None] = {}
"""The latest answers, since the core asks both before and after a download."""


def describe(
    raw: Mapping[str, Any],
    fastest: Way,
    num_stored: int | None = None,
    *,
    may_import_torch: bool = False,
) -> FallbackSpec | None:
    """Return the spec for a `config.json`, or None if transformers has no such causal model.

    `num_stored` is the number of values in the checkpoint's files, if they are there.
    """
    if not isinstance(raw.get("model_type"), str):
        return None
    check_counts(Fields(raw))
    # The survey runs in float32, and a config's `dtype` may be known only from its weights.
    config_json = json.dumps(_without_ignored({**raw, "dtype": None}), sort_keys=True)
    try:
        spec = _surveyed[config_json, fastest]
    except KeyError:
        is_here = may_import_torch or "torch" in sys.modules
        spec = (_survey_here if is_here else _survey_in_child)(config_json, fastest, num_stored)
        for key in list(_surveyed)[:-_NUM_REMEMBERED]:
            _surveyed.pop(key, None)
        _surveyed[config_json, fastest] = spec
    return spec and replace(spec, dtype=raw["dtype"])


def _without_ignored(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    kept = (key for key in value if key.lstrip("_") not in _IGNORED_KEYS)
    return {key: _without_ignored(value[key]) for key in kept}


def _survey_here(config_json: str, fastest: Way, num_stored: int | None) -> FallbackSpec | None:
    _import_torch_alone()
    from bedplate_transformers.survey import survey

    # OpenMP's team ends with its thread. One that stayed would compete with the device's.
    with ThreadPoolExecutor(1) as thread:
        spec = thread.submit(survey, config_json, fastest, num_stored).result()
    gc.collect()  # The stand-in weights can be large, and the memory budget would count them.
    return spec


def _import_torch_alone() -> None:
    """torch imports every vendor's extension that is installed, and fails if any of them does."""
    with ExitStack() as undo:
        if _AUTOLOAD not in os.environ:
            os.environ[_AUTOLOAD] = "0"
            undo.callback(os.environ.pop, _AUTOLOAD, None)
        import torch
    # MKL picks its kernels at the first such call, and threads that race to it can pick badly.
    torch.ones(1, dtype=torch.float32, device="cpu").cos()


def _survey_in_child(config_json: str, fastest: Way, num_stored: int | None) -> FallbackSpec | None:
    child = subprocess.run(
        [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(list(map(str, sys.path)))],
        input=json.dumps([config_json, fastest, num_stored]).encode(),
        capture_output=True,
        env={**os.environ, **_CHILD_VARIABLES},
        check=False,
    )
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        raise ModelError(
            "The process that asks transformers about this model ended with "
            f"{lines[-1] if lines else f'status {child.returncode}'}. Check the free memory, and "
            "that `import transformers` works."
        )
    answer: FallbackSpec | BedplateError | None = pickle.loads(child.stdout)
    if isinstance(answer, BedplateError):
        raise answer
    return answer


def answer_parent() -> None:
    """Run the survey on the arguments on stdin, and write the spec or the refusal to stdout."""
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # A model's code may print.
        try:
            pickle.dump(_survey_here(*json.load(sys.stdin)), pipe)
        except BedplateError as error:
            pickle.dump(error, pipe)
