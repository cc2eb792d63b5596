"""Tiny checkpoints that take images, and what transformers makes of a chat with them."""

import io
import json

import numpy as np
import torch
import transformers
from PIL import Image

from support.checkpoints import make_checkpoint, make_tokenizer, no_progress_bars

_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
_QWEN = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
_QWEN |= {"out_hidden_size": 64, "num_position_embeddings": 16}
_FENCE, _TILES = "<fake_token_around_image>", [f"<row_{r}_col_{c}>" for r in "12" for c in "12"]
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_GEMMA_TOKENS = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]
_IMAGE_ID = 300


def _qwen(text_family, vision, sections):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    return {
        "text": (
            text_family,
            {"rope_parameters": rope, "num_hidden_layers": 4} | vision.pop("text", {}),
        ),
        "config": {"vision_config": _QWEN | vision, "vision_start_token_id": _IMAGE_ID + 1},
        "tokens": _QWEN_TOKENS,
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
        "images": lambda: transformers.Qwen2VLImageProcessorPil(
            patch_size=4, min_pixels=256, max_pixels=4096
        ),
    }


def _idefics(processor):
    return {
        "text": ("llama", {}),
        "config": {"vision_config": _SIGLIP, "scale_factor": 2},
        "tokens": ["<image>", _FENCE, "<global-img>", "<end_of_utterance>", *_TILES],
        "written": "<image>",
        "images": lambda: getattr(transformers, processor)(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        ),
    }


FAMILIES = {
    "idefics3": _idefics("Idefics3ImageProcessorPil"),
    "smolvlm": _idefics("SmolVLMImageProcessorPil"),
    "gemma3": {
        "text": ("gemma3_text", {"sliding_window": 12}),
        "config": {
            "vision_config": _SIGLIP | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
        },
        "tokens": _GEMMA_TOKENS,
        "written": "<start_of_image>",
        "images": lambda: transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
    },
    "qwen3_vl": _qwen(
        "qwen3", {"deepstack_visual_indexes": [0, 2], "text": {"head_dim": 32}}, [8, 5, 3]
    ),
    "qwen3_5": _qwen("qwen3_5_text", {"text": {"num_hidden_layers": 3}}, [2, 1, 1]),
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_seeing_checkpoint(folder, family):
    recipe = FAMILIES[family]
    text_family, changes = recipe["text"]
    changes = {"vocab_size": 320, "max_position_embeddings": 512} | changes
    if family == "qwen3_5":
        changes["layer_types"] = ["linear_attention", "full_attention", "full_attention"]
    make_checkpoint(folder / "text", text_family, **changes)
    with no_progress_bars(), torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        text = transformers.AutoModelForCausalLM.from_pretrained(folder / "text", use_kernels=False)
        text_config = text.config.to_dict()
        if family == "qwen3_vl":
            text_config["model_type"] = "qwen3_vl_text"
        config = transformers.AutoConfig.for_model(
            family, text_config=text_config, **json.loads(json.dumps(recipe["config"]))
        )
        config.image_token_id = _IMAGE_ID
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for name, parameter in model.named_parameters():
            size = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.3
            parameter.normal_(int(parameter.ndim == 1 and name.endswith("weight")), size)
        model.get_decoder().load_state_dict(text.model.state_dict())
        model.lm_head.load_state_dict(text.lm_head.state_dict())
        model.save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": recipe["tokens"]})
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", recipe["written"])
    tokenizer.save_pretrained(folder)
    recipe["images"]().save_pretrained(folder)
    return folder


def _tiny_processor(folder, family):
    tokenizer, images = (
        transformers.AutoTokenizer.from_pretrained(folder),
        FAMILIES[family]["images"](),
    )
    if family == "gemma3":
        tokenizer.image_token, tokenizer.boi_token, tokenizer.eoi_token = _GEMMA_TOKENS
        tokenizer.image_token_id, tokenizer.boi_token_id = _IMAGE_ID, _IMAGE_ID + 1
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)
    if family in ("idefics3", "smolvlm"):
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=16)

    class WithoutVideo(transformers.Qwen3VLProcessor):  # Its video processor needs torchvision.
        def check_argument_for_proper_class(self, name, argument):
            pass

    return WithoutVideo(images, tokenizer)


def seeing_logits(folder, messages, more_ids=(), dtype=torch.float32):
    """Return the ids of transformers' prompt, and its logits for those and `more_ids`."""
    with no_progress_bars(), torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, use_kernels=False
        )
    if isinstance(folder, str):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        render = processor.apply_chat_template
    else:
        processor = _tiny_processor(folder, model.config.model_type)
        render = processor.tokenizer.apply_chat_template
    parts = [x for each in messages if isinstance(each["content"], list) for x in each["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    text = render(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    prompt, more = inputs["input_ids"][0].tolist(), torch.tensor([more_ids], dtype=torch.int64)
    inputs.pop("attention_mask", None)
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], more * (name == "input_ids")], dim=1)
    with torch.no_grad():
        return prompt, model(**inputs, use_cache=False).logits[0].float()


def noise(seed, width=48, height=40):
    pixels = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)


def as_file(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def asking(*parts):
    """Return a conversation of one message, of these texts and images."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return [{"role": "user", "content": content}]
