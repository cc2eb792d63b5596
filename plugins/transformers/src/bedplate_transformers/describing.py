"""Gets a model's spec from the survey, without importing torch into a process that lacks it."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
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
_CHILD_VARIABLES = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "HF_HUB_OFFLINE": "1"}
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
    raw: Mapping[str, Any], fastest: Way, num_stored: int | None = None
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
        spec = _survey(config_json, fastest, num_stored)
        for key in list(_surveyed)[:-_NUM_REMEMBERED]:
            _surveyed.pop(key, None)
        _surveyed[config_json, fastest] = spec
    return spec and replace(spec, dtype=raw["dtype"])


def _without_ignored(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    kept = (key for key in value if key.lstrip("_") not in _IGNORED_KEYS)
    return {key: _without_ignored(value[key]) for key in kept}


def _survey(config_json: str, fastest: Way, num_stored: int | None) -> FallbackSpec | None:
    if "torch" in sys.modules:
        from bedplate_transformers.survey import survey

        return survey(config_json, fastest, num_stored)

    # Plugins have yet to set the variables that torch reads as it is imported.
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
        from bedplate_transformers.survey import survey

        try:
            pickle.dump(survey(*json.load(sys.stdin)), pipe)
        except BedplateError as error:
            pickle.dump(error, pipe)
