"""LoRA adapters that peft itself makes and saves, and the logits that it gives with them."""

import warnings

import peft
import torch
import transformers

from support.checkpoints import no_progress_bars


def _load(model):
    with no_progress_bars():
        return transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, use_kernels=False
        )


def make_adapter(model, folder, *, seed=0, strength=0.3, dtype=torch.float32, **settings):
    """Save one that changes each matrix by about `strength` times its size. Return `folder`."""
    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | settings
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        wrapped = peft.get_peft_model(_load(model), peft.LoraConfig(**settings))
        for layer in wrapped.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                size = strength * layer.get_base_layer().weight.std() / layer.scaling["default"]
                down, up = (x for name, x in layer.named_parameters() if "lora_" in name)
                down.normal_(0, len(down) ** -0.5), up.normal_(0, float(size))
        wrapped.to(dtype).save_pretrained(folder)
    return folder


def peft_logits(model, adapter, token_ids, dtype=torch.float32):
    """Return peft's logits, or with no adapter the base model's."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        loaded = peft.PeftModel.from_pretrained(_load(model), adapter) if adapter else _load(model)
        return loaded.to(dtype).eval()(torch.tensor([token_ids]), use_cache=False).logits[0].float()
