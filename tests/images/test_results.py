"""What a model makes of images, against transformers."""

import pytest
import torch
from PIL import Image, ImageDraw

from bedplate import ChatPrompt, Engine, SamplingParams
from bedplate.plugin import FEATURES, EncoderAttentionSpec, Manifest, hookimpl
from support.marks import slow
from support.oracle import mean_kl
from support.published import template
from support.reference_device import ReferenceDevice
from support.seeing import FAMILIES, asking, noise, seeing_logits

CHAT = [
    *asking(noise(0), "What is this, and ", noise(1, 24, 64), noise(2, 80, 32), "these?"),
    {"role": "assistant", "content": "Noise."},
    *asking("And this one again?", noise(0)),
]
DRAWN = SamplingParams(max_tokens=6, seed=0, ignore_eos=True, logprobs=0, logit_bias={300: -100})


class Watcher:
    manifest = Manifest(contract=1, features=set(FEATURES))

    @hookimpl(wrapper=True)
    def bedplate_ops(self):
        self.ops, self.filled = (yield), []
        fill = self.ops.fill
        self.ops.fill = lambda inflow, rows: (self.filled.append(rows), fill(inflow, rows))
        return self.ops


def assert_matches_transformers(engine, folder):
    (output, _) = engine.chat([CHAT, asking("Hi")], DRAWN)
    prompt, expected = seeing_logits(folder, CHAT, output.token_ids[:-1])
    assert output.prompt_token_ids == prompt
    decoded = expected[len(prompt) - 1 :].log_softmax(-1)[range(6), output.token_ids]
    actual = torch.tensor([each.logprob for each in output.logprobs])
    torch.testing.assert_close(actual, decoded, rtol=0, atol=2e-4)
    assert mean_kl(expected[: len(prompt)], engine.logits(engine.chat_prompt(CHAT))) < 1e-8


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_several_images_match_transformers_through_chunks(seeing, family, device):
    plugins = [ReferenceDevice(1 << 30)] if device == "reference" else []
    with Engine(
        seeing(family), plugins=plugins, max_num_batched_tokens=23, max_num_seqs=4
    ) as engine:
        assert_matches_transformers(engine, seeing(family))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_vl", {"tensor_parallel_size": 2}),
        ("qwen3_vl", {"pipeline_parallel_size": 2}),
        slow("gemma3", {"pipeline_parallel_size": 2}),
        ("qwen3_vl", {"speculative": "ngram", "max_adapters": 1}),
        ("idefics3", {"options": {"images.cache_tokens": 1}}),
    ],
    ids=str,
)
def test_they_match_with_other_settings(seeing, family, settings):
    with Engine(seeing(family), **settings) as engine:
        assert_matches_transformers(engine, seeing(family))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_bits_do_not_depend_on_cuts_or_recording(seeing, family):
    def logits(**settings):
        with Engine(seeing(family), dtype="bfloat16", **settings) as engine:
            assert "one native call" in engine.plan.facts["graph"] or settings
            return engine.logits(engine.chat_prompt(CHAT))

    assert torch.equal(
        logits(), logits(enforce_eager=True, max_num_batched_tokens=17, max_num_seqs=2)
    )


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("bfloat16", 1e-3)])
def test_attention_over_patches_matches_torch(seeing, dtype, error):
    watcher = Watcher()
    with Engine(seeing("idefics3"), dtype=dtype, plugins=[watcher]):
        for count, size in (1, 64), (300, 72), (515, 80):
            q, k, v = torch.randn(3, count, 3, size, generator=torch.Generator().manual_seed(0))
            expected = torch.einsum(
                "hab,bhd->ahd", (q.transpose(0, 1) @ k.permute(1, 2, 0) / 8).softmax(-1), v
            )
            spec = EncoderAttentionSpec(num_heads=3, head_size=size, scale=1 / 8)
            actual = watcher.ops.patch_attention(
                q.flatten(1), k.flatten(1), v.flatten(1), None, spec
            )
            torch.testing.assert_close(actual, expected.flatten(1), rtol=0, atol=error)


def test_quantisation_leaves_the_tower_alone(seeing):
    def rows(quantization):
        watcher = Watcher()
        with Engine(seeing("idefics3"), plugins=[watcher], quantization=quantization) as engine:
            engine.logits(engine.chat_prompt(asking(noise(0, 32, 8))))
        return torch.cat(watcher.filled)

    assert torch.equal(rows(None), rows("int4"))


def test_a_published_template_takes_images_from_users_and_tools(seeing, tmp_path):
    (tmp_path / "template").write_text(template("Qwen3.5-4B"))
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        *asking("See ", noise(0, 32, 16), " <|image_pad|>"),
        {"role": "assistant", "tool_calls": [call, call | {"id": "b"}]},
        *(
            {**asking(noise(1, side, side))[0], "role": "tool", "tool_call_id": name}
            for name, side in (("b", 24), ("a", 16))
        ),
    ]
    with Engine(seeing("qwen3_5"), chat_template=tmp_path / "template") as engine:
        prompt = engine.chat_prompt(messages)
        assert isinstance(prompt, ChatPrompt)
        assert [image.spans[0].num_tokens for image in prompt.images] == [8, 4, 9]
        assert prompt.count(300) == 21
        assert f"See <|vision_start|>{'<|image_pad|>' * 8}<|vision_end|> <" in engine.detokenize(
            prompt
        )


def circle(colour):
    image = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(image).ellipse((200, 8, 312, 120), fill=colour)
    return asking(image, "What colour is the circle?")


@pytest.mark.slow
def test_the_real_model_names_colours_and_matches_transformers():
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    with Engine(model) as engine:
        for colour in "red", "blue":
            (output,) = engine.chat(circle(colour), SamplingParams(max_tokens=12, temperature=0))
            assert colour in output.text.lower()
        prompt, expected = seeing_logits(model, circle("blue"))
        assert engine.chat_prompt(circle("blue")) == prompt
        divergence = mean_kl(expected, engine.logits(engine.chat_prompt(circle("blue"))))
        print("KL", divergence)
        assert divergence < 0.001
