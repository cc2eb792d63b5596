"""The encoder cache, whose cached prompts an image may use, and what text alone pays."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from bedplate import Engine, ModelError, RequestError, SamplingParams
from support.seeing import as_file, asking, noise
from support.simulated import card_witness

ONE = SamplingParams(max_tokens=1, temperature=0, logprobs=5)


def ask(engine, *parts):
    """Return how many tokens were encoded, how many were cached, and the logprobs."""
    before = engine.stats().encoded_tokens
    (output,) = engine.chat(asking(*parts), ONE)
    return engine.stats().encoded_tokens - before, output.num_cached_tokens, output.logprobs


def test_an_image_is_encoded_once_and_other_pixels_share_no_prefix(seeing):
    with Engine(seeing("qwen3_vl"), block_size=16) as engine:
        encoded, cached, first = ask(engine, noise(0), "Why?")
        assert (encoded, cached) == (30, 0)
        assert ask(engine, as_file(noise(0)), "Why?") == (0, 48, first)
        assert ask(engine, "Look at", noise(0))[:2] == (0, 0)
        other = noise(0)
        other.putpixel((47, 39), (1, 2, 3))
        assert ask(engine, other, "Why?")[:2] == (30, 0)
        engine.reset_encoder_cache()
        assert ask(engine, "Now see", noise(0))[:2] == (30, 0)
        for level in 1, 2:
            engine.sleep(level)
            engine.wake()
            assert ask(engine, noise(0), "Why?") == (30, 0, first)


def test_the_cache_is_bounded_and_drops_the_least_recently_used(seeing):
    options = {"images.cache_tokens": 60, "images.max_tokens": 30}
    with Engine(seeing("qwen3_vl"), options=options, enable_prefix_caching=False) as engine:
        assert [ask(engine, noise(n))[0] for n in (0, 1, 0, 2, 0, 1)] == [30, 30, 0, 30, 0, 30]
        assert ask(engine, noise(3, 400, 400))[0] == 25
        sizes = {item.name: item.size_bytes for item in engine.plan.budget.items}
        assert sizes["encoder cache"] == 60 * 3 * 64 * 4
        assert sizes["image encoder"] > 0
        crowd = [asking(noise(n), noise(n + 1)) for n in range(6)]
        alone = [engine.chat(each, ONE)[0].logprobs for each in crowd]
        assert [output.logprobs for output in engine.chat(crowd, ONE)] == alone


def test_the_connector_keeps_images_apart(seeing, tmp_path):
    shared = {"kv_connector": "folder", "options": {"folder.path": tmp_path}, "block_size": 16}
    with Engine(seeing("qwen3_vl"), **shared) as engine:
        first = ask(engine, noise(0), "Why?")[2]
    with Engine(seeing("qwen3_vl"), **shared) as engine:
        assert ask(engine, noise(1), "Why?")[:2] == (30, 0)
        assert ask(engine, noise(0), "Why?") == (0, 48, first)


def test_a_failed_encoder_fails_only_requests_with_images(seeing, tmp_path):
    folder = shutil.copytree(seeing("idefics3"), tmp_path / "model")
    with Engine(folder) as engine:
        with engine.stream("Hi", SamplingParams(max_tokens=300, ignore_eos=True)) as stream:
            os.utime(folder / "model.safetensors")
            with pytest.raises(ModelError, match="has changed on disk"):
                engine.chat(asking(noise(0)), SamplingParams(n=3, max_tokens=2))
            assert sum(len(delta.token_ids) for delta in stream) == 300
        assert engine.stats().used_blocks == 0
        engine.load(folder)
        assert ask(engine, noise(0))[0] == 80


def test_an_engine_that_takes_no_images_says_why_and_reads_text(seeing, llama, tmp_path):
    folder = seeing("gemma3")
    with Engine(folder) as engine:
        expected = engine.logits("Hello there")
        engine.save_sharded_state(tmp_path / "saved")
    cases = [
        (folder, {"max_images": 0}, "max_images is 0"),
        (folder, {"disabled_plugins": "images"}, "bedplate-transformers"),
        (folder, {"plugins": [card_witness()], "warm_up": False}, "feature `images`"),
        (tmp_path / "saved", {}, "vision tower"),
    ]
    for model, settings, why in cases:
        with Engine(model, **settings) as engine:
            assert not any("encoder" in item.name for item in engine.plan.budget.items)
            with pytest.raises(RequestError, match=why):
                ask(engine, noise(0))
            if "plugins" not in settings:
                assert torch.equal(engine.logits("Hello there"), expected)
    with Engine(llama) as engine, pytest.raises(RequestError, match="on text alone"):
        ask(engine, noise(0))
    with (
        Engine(folder, max_num_batched_tokens=17, max_num_seqs=3) as engine,
        pytest.raises(RequestError, match="Raise max_num_batched_tokens"),
    ):
        ask(engine, noise(0))


def test_text_imports_neither_transformers_nor_pillow(seeing):
    program = f"""
import sys, bedplate
with bedplate.Engine({str(seeing("qwen3_5"))!r}) as engine:
    assert "images" in engine.plan.config.features
    engine.chat([{{"role": "user", "content": "Hi"}}], bedplate.SamplingParams(max_tokens=2))
assert not {{"transformers", "PIL"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_prompt_that_may_not_be_cut_fits_the_cache(seeing):
    settings = {"enable_chunked_prefill": False, "options": {"images.cache_tokens": 1}}
    with Engine(seeing("idefics3"), **settings) as engine:
        sizes = {item.name: item.size_bytes for item in engine.plan.budget.items}
        assert sizes["encoder cache"] == engine.plan.config.max_model_len * 64 * 4
