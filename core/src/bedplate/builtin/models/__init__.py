"""The plugin that supplies the built-in model families, a file for each."""

from collections.abc import Mapping

from bedplate.builtin.models.bert import Bert, Roberta
from bedplate.builtin.models.deepseek import DeepseekV2, DeepseekV3
from bedplate.builtin.models.gemma import Gemma2, Gemma3
from bedplate.builtin.models.gemma4 import Gemma4, Gemma4Unified
from bedplate.builtin.models.glm4_moe import Glm4Moe
from bedplate.builtin.models.gpt2 import GPT2
from bedplate.builtin.models.gpt_oss import GptOss
from bedplate.builtin.models.granite_hybrid import GraniteHybrid
from bedplate.builtin.models.idefics3 import Idefics3
from bedplate.builtin.models.lfm2 import Lfm2
from bedplate.builtin.models.llama import Llama, Mistral, Qwen2, Qwen3
from bedplate.builtin.models.ministral3 import Ministral3
from bedplate.builtin.models.mixtral import Mixtral
from bedplate.builtin.models.modernbert import ModernBert
from bedplate.builtin.models.mpnet import MPNet
from bedplate.builtin.models.phi3 import Phi3
from bedplate.builtin.models.qwen3_5 import Qwen35
from bedplate.builtin.models.qwen3_5_moe import Qwen35Moe
from bedplate.builtin.models.qwen3_moe import Qwen3Moe
from bedplate.builtin.models.qwen3_vl import Qwen3VL
from bedplate.builtin.models.smollm3 import SmolLM3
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
    Gemma2,
    Gemma3,
    Gemma4,
    Gemma4Unified,
    Phi3,
    GptOss,
    Ministral3,
    Mixtral,
    Qwen35Moe,
    Glm4Moe,
    SmolLM3,
    Lfm2,
    Idefics3,
    Qwen3VL,
    Bert,
    Roberta,
    MPNet,
    ModernBert,
)
BUILTIN_MODELS = {name: family for family in _FAMILIES for name in family.transformers_classes}


@hookimpl(trylast=True)
def bedplate_models() -> Mapping[str, type[Model]]:
    """Asked last, so that any other plugin can replace a family."""
    return BUILTIN_MODELS
