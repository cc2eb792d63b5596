"""Images on the simulated devices."""

import pytest
import torch

from bedplate import Engine, RequestError, SamplingParams
from bedplate.plugin import FEATURES
from images.test_results import CHAT, DRAWN
from support.marks import slow
from support.oracle import mean_kl
from support.seeing import asking, noise, seeing_logits
from support.simulated import card_witness

SMALL = {"max_model_len": 512, "max_num_seqs": 2, "kv_cache_memory_bytes": 3 << 20}
LAZY = {"hpu.mode": "lazy", "hpu.image_bucket_step": 16, "images.max_tokens": 64}


@pytest.mark.parametrize(
    ("device", "family", "options"),
    [
        ("hpu", "qwen3_vl", LAZY),
        slow("hpu", "idefics3", LAZY),
        # Its passes are shorter than its steps, and must not end within an image.
        slow("hpu", "gemma3", LAZY | {"hpu.prompt_query_max": 32}),
        slow("hpu", "qwen3_5", {"images.max_tokens": 64}),
        slow("npu310p", "qwen3_vl", {}),
        slow("npu310p", "idefics3", {}),
        slow("npu", "qwen3_vl", {}),
        slow("npu", "gemma3", {}),
        slow("cuda", "qwen3_vl", {}),
        slow("cuda", "gemma3", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_device_is_as_close_as_its_rounding_allows(seeing, device, family, options):
    settings = SMALL | {"block_size": 32 if device == "hpu" else 128}
    settings["dtype"] = "float16" if device == "npu310p" else "bfloat16"
    folder, plugins = seeing(family), [card_witness(set(FEATURES))]
    with Engine(
        folder, device=device, simulate=True, options=options, plugins=plugins, **settings
    ) as engine:
        compiles = engine.stats().counters["card"]
        (output, _) = engine.chat([CHAT, asking("Hi")], DRAWN)
        logits = engine.logits(engine.chat_prompt(CHAT))
        if device == "hpu":
            assert any("encoder" in each.summary for each in engine.plan.warm_ups)
            assert engine.stats().counters["card"] == compiles
    dtype = getattr(torch, settings["dtype"])
    prompt, exact = seeing_logits(folder, CHAT, output.token_ids[:-1])
    _, rounded = seeing_logits(folder, CHAT, output.token_ids[:-1], dtype)
    end = len(prompt)
    assert mean_kl(exact[:end], logits) < 1.5**2 * mean_kl(exact[:end], rounded[:end])
    exact, rounded = exact.log_softmax(-1), rounded.log_softmax(-1)
    decoded = torch.tensor([each.logprob for each in output.logprobs])
    errors = decoded - exact[end - 1 :][range(6), output.token_ids]
    assert errors.abs().max() < (exact - rounded).abs().max()


@pytest.mark.slow
def test_a_device_whose_attention_cannot_look_ahead_reads_only_text(seeing):
    with Engine(
        seeing("gemma3"), device="npu310p", simulate=True, dtype="float16", **SMALL
    ) as engine:
        assert engine.chat(asking("Hi"), SamplingParams(max_tokens=1))[0].token_ids
        with pytest.raises(RequestError, match="npu310p does not declare the feature `image-att"):
            engine.chat(asking(noise(0)))
