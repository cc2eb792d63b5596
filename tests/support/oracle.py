"""What transformers computes, and how far other logits are from it."""

from pathlib import Path

import torch
import transformers

from support.checkpoints import no_progress_bars

PROSE = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")

# As in the worker: the first such call can be imprecise if threads share it.
torch.ones(1).cos()


def oracle_logits(model_name_or_folder, token_ids):
    """Return transformers' float32 logits, `[tokens, vocab]`."""
    with no_progress_bars(), torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            model_name_or_folder, dtype=torch.float32, use_kernels=False
        )
    with torch.no_grad():
        return model(torch.tensor([list(token_ids)]), use_cache=False).logits[0]


def mean_kl(expected_logits, actual_logits):
    """Return KL(expected || actual) in nats, averaged over the tokens."""
    assert expected_logits.shape == actual_logits.shape
    total = 0.0
    # In pieces, since a vocabulary's worth of doubles for every token is a lot of memory.
    for pieces in zip(expected_logits.split(64), actual_logits.split(64), strict=True):
        expected, actual = (piece.double().log_softmax(dim=-1) for piece in pieces)
        total += (expected.exp() * (expected - actual)).sum().item()
    return total / len(expected_logits)


def prose_tokens(model_name_or_folder, count):
    """Return the first `count` tokens of prose.txt, which has about 900 for a real tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name_or_folder)
    token_ids = tokenizer.encode(PROSE, add_special_tokens=False)
    assert len(token_ids) >= count, f"prose.txt has only {len(token_ids)} tokens"
    return token_ids[:count]
