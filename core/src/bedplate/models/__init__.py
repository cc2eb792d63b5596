"""Architectures written against `Ops`, and checkpoint reading. Only `loading` imports torch."""

from collections.abc import Mapping

from bedplate.models.gpt2 import GPT2
from bedplate.models.llama import Llama, Mistral, Qwen2, Qwen3
from bedplate.plugin import Model

BUILTIN_MODELS: Mapping[str, type[Model]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "GPT2LMHeadModel": GPT2,
}
