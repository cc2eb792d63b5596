"""Architectures written against `Ops`, and checkpoint reading. Only `loading` imports torch."""

from collections.abc import Mapping

from bedplate.models.bert import Bert, Roberta
from bedplate.models.deepseek import DeepseekV2, DeepseekV3
from bedplate.models.gpt2 import GPT2
from bedplate.models.granite_hybrid import GraniteHybrid
from bedplate.models.llama import Llama, Mistral, Qwen2, Qwen3
from bedplate.models.qwen3_5 import Qwen35
from bedplate.models.qwen3_moe import Qwen3Moe
from bedplate.plugin import Model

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
