"""All the device plugins together, on a machine that has none of their cards."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from bedplate import Engine, SamplingParams
from bedplate_ascend.discovery import find_hardware
from bedplate_hpu.probe import probe
from support.oracle import mean_kl, oracle_logits, prose_tokens
from support.simulated import bedplate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
without_a_card = pytest.mark.skipif(
    probe().present or find_hardware().chips > 0, reason="this machine has a card"
)


@pytest.mark.parametrize(
    ("settings", "most_kl"),
    [
        # transformers' own float16 and bfloat16 give 0.000013 and 0.00095.
        ({"device": "npu310p"}, 0.0002),
        ({"device": "npu310p", "quantization": "int8"}, 0.01),
        ({"device": "npu", "runner": "xlite", "options": {"xlite.mode": "full"}}, 0.002),
    ],
    ids=["npu310p", "npu310p-int8", "xlite"],
)
@pytest.mark.slow
def test_a_real_model_on_a_simulated_device(settings, most_kl):
    # In float32 each token of this reply leads by about 1.9 or more. Without "Be brief", the end
    # leads by only 0.26, and int8's rounding decides it.
    question = [{"role": "user", "content": "What is the capital of France? Be brief."}]
    token_ids = prose_tokens(MODEL, 255)
    with Engine(MODEL, simulate=True, max_model_len=256, max_num_seqs=2, **settings) as engine:
        [answer] = engine.chat(question, SamplingParams(max_tokens=12, temperature=0))
        divergence = mean_kl(oracle_logits(MODEL, token_ids), engine.logits(token_ids))
    print(f"\n{settings}: mean KL {divergence:.1e}")  # the figures in docs/performance.md
    assert answer.text == "The capital of France is Paris."
    assert divergence < most_kl


@pytest.mark.slow
def test_three_devices_serve_side_by_side(llama):
    tokens = [(37 * i + i * i) % 300 for i in range(50)]
    settings = {"max_model_len": 64, "max_num_seqs": 1, "kv_cache_memory_bytes": "1MiB"}
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        engines = [
            stack.enter_context(Engine(llama, device=name, simulate=name != "cpu", **settings))
            for name in ("cpu", "hpu", "npu310p")
        ]
        answers = list(threads.map(lambda engine: engine.logits(tokens), engines))
    expected = oracle_logits(llama, tokens)
    assert [mean_kl(expected, logits) < 0.002 for logits in answers] == [True] * 3


@without_a_card
def test_each_absent_device_says_why():
    found = {each["name"]: each for each in json.loads(bedplate("plugins", "--json").stdout)}
    assert (found["cpu"]["state"], found["xlite"]["state"]) == ("active", "available")
    for name, words in {"hpu": "no Gaudi", "npu": "no Ascend", "npu310p": "no Ascend"}.items():
        assert found[name]["state"] == "absent"
        assert words in found[name]["detail"]


@without_a_card
def test_a_torch_extension_that_does_not_load_does_not_stop_the_cpu(llama, tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: no such file')")
    info = tmp_path / "torch_npu-2.13.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: torch_npu\nVersion: 2.13.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    arguments = "run", llama, "Hello", "--max-tokens", "2", "--json"
    assert json.loads(bedplate(*arguments, env=environment).stdout)["device"] == "cpu"
    forced = bedplate(*arguments, env={**environment, "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"})
    assert "torch_npu" in forced.stderr
