"""Architectures written against `Ops`, and checkpoint reading. Only `loading` imports torch."""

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

BUILTIN_MODELS: Mapping[str, type[Model]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "GPT2LMHeadModel": GPT2,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Qwen3_5ForCausalLM": Qwen35,
    "Qwen3_5ForConditionalGeneration": Qwen35,
    "GraniteMoeHybridForCausalLM": GraniteHybrid,
    "DeepseekV2ForCausalLM": DeepseekV2,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "BertModel": Bert,
    "BertForMaskedLM": Bert,
    "BertForPreTraining": Bert,
    "RobertaModel": Roberta,
    "RobertaForMaskedLM": Roberta,
    "XLMRobertaModel": Roberta,
    "XLMRobertaForMaskedLM": Roberta,
}


@hookimpl(trylast=True)
def bedplate_models() -> Mapping[str, type[Model]]:
    return BUILTIN_MODELS
