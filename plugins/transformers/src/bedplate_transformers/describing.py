"""Gets a model's spec from the survey, without importing torch into a process that lacks it."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from bedplate.modeling import MAX_LAYERS, Fields
from bedplate.plugin import BedplateError, ModelError
from bedplate_transformers.blueprint import FallbackSpec, Way

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from bedplate_transformers.describing import answer_parent; answer_parent()"
)
_CHILD_VARIABLES = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "HF_HUB_OFFLINE": "1"}
_DEPTH_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers")
# The implementations can name kernels on the hub. The others change what a forward pass returns,
# or describe files that the core has already decoded.
_IGNORED_KEYS = {
    *("attn_implementation", "attn_implementation_internal", "fusion_config"),
    *("experts_implementation", "experts_implementation_internal", "quantization_config"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
}


def describe(raw: Mapping[str, Any], fastest: Way) -> FallbackSpec | None:
    """Return the spec for a `config.json`, or None if transformers has no such causal model."""
    if not isinstance(raw.get("model_type"), str):
        return None
    # Building a module takes time and memory for each layer, so a damaged count must not get there.
    for fields in (Fields(raw), Fields(raw).section("text_config")):
        for key in _DEPTH_KEYS:
            if isinstance(depth := fields.raw.get(key), int) and depth > MAX_LAYERS:
                raise fields.invalid(key, f"must be at most {MAX_LAYERS}")
    return _describe(json.dumps(_without_ignored(raw), sort_keys=True), fastest)


def _without_ignored(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    kept = (key for key in value if key.lstrip("_") not in _IGNORED_KEYS)
    return {key: _without_ignored(value[key]) for key in kept}


@lru_cache(maxsize=8)
def _describe(config_json: str, fastest: Way) -> FallbackSpec | None:
    if "torch" in sys.modules:
        from bedplate_transformers.survey import survey

        return survey(config_json, fastest)

    # Plugins have yet to set the variables that torch reads as it is imported.
    child = subprocess.run(
        [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(list(map(str, sys.path))), fastest],
        input=config_json.encode(),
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
    """Survey the config on stdin, and write the spec or the refusal to stdout."""
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # A model's code may print.
        from bedplate_transformers.survey import survey

        fastest: Any = sys.argv[2]
        try:
            pickle.dump(survey(sys.stdin.read(), fastest), pipe)
        except BedplateError as error:
            pickle.dump(error, pipe)
