import os

import pytest

from bedplate.plugin import AttentionSpec, Config, ModelSpec, Settings
from bedplate_hpu.options import HpuOptions


@pytest.fixture(autouse=True)
def no_gaudi_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("VLLM_", "PT_HPU_", "QUANT_CONFIG")):
            monkeypatch.delenv(name)


@pytest.fixture
def make_config():
    """By default, the dimensions of Llama 3 8B."""

    def make(options=None, *, layers=32, kv_heads=8, head_size=128, **settings):
        attention = AttentionSpec(num_heads=32, num_kv_heads=kv_heads, head_size=head_size, scale=1)
        model = ModelSpec(
            architecture="LlamaForCausalLM",
            dtype="bfloat16",
            vocab_size=128256,
            hidden_size=4096,
            intermediate_size=14336,
            max_positions=8192,
            layers=(attention,) * layers,
            norm_eps=1e-5,
            activation="silu",
        )
        return Config(
            model=model,
            settings=Settings(**{"block_size": 128, **settings}),
            given=frozenset(settings),
            plugin_options={"hpu": HpuOptions(**options or {})},
        )

    return make
