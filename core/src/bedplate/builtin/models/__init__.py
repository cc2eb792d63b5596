"""The plugin that supplies the built-in model families, a file for each."""

from collections.abc import Mapping

from bedplate.builtin.models.bert import Bert, Roberta
from bedplate.builtin.models.deepseek import DeepseekV2, DeepseekV3
from bedplate.builtin.models.gpt2 import GPT2
from bedplate.builtin.models.granite_hybrid import GraniteHybrid
from bedplate.builtin.models.llama import Llama, Mistral, Qwen2, Qwen3
from bedplate.builtin.models.qwen3_5 import Qwen35
from bedplate.builtin.models.qwen3_moe import Qwen3Moe
from bedplate.plugin import Manifest, Model, hookimpl

manifest = Manifest(contract=1)

_FAMILIES: tuple[type[Model], ...] = (
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    GPT2,
    Qwen3Moe,
    Qwen35,
    GraniteHybrid,
    DeepseekV2,
    DeepseekV3,
    Bert,
    Roberta,
)
BUILTIN_MODELS = {name: family for family in _FAMILIES for name in family.transformers_classes}


@hookimpl(trylast=True)
def bedplate_models() -> Mapping[str, type[Model]]:
    """Asked last, so that any other plugin can replace a family."""
    return BUILTIN_MODELS
