"""A folder's tokenizer as an engine would have it, without the engine."""

from bedplate.builtin.tokenizer import bedplate_tokenizer
from bedplate.engine.tokenizer import Tokenizer


def load_tokenizer(folder):
    return Tokenizer(bedplate_tokenizer(folder))
