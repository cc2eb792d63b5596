"""Published chat templates, read from llama.cpp's source package, and tiny models that use them."""

import fcntl
import json
import re
from functools import cache

from tokenizers import AddedToken, Tokenizer

from benchmarks.peers import llama_cpp
from benchmarks.peers.store import STORE
from support.checkpoints import make_checkpoint

VOCAB_SIZE = 448

# The spellings that these families' vocabularies have as single tokens.
_SPECIAL = re.compile(
    r"<\|[^\s<>|]+\|>|<\|\w+>|<\w+\|>|<\uff5c[^\s<>\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]|</?s>"
    r"|<(?:start|end)_of_turn>|<seed:[be]os>"
)
_ORDINARY = re.compile(
    r"</?(?:(?:seed:|minimax:)?(?:think|tool_call)|tool_response|arg_key|arg_value)>"
    r"|\uff5cDSML\uff5c"
)


@cache
def locked(set_up):
    """Return what one of the peers' functions does. Test processes may ask at once."""
    STORE.mkdir(exist_ok=True)
    with (STORE / "set-up.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return set_up()


def llama_cpp_folder():
    return locked(llama_cpp.source) / "vendor" / "llama.cpp"


def _folder():
    return llama_cpp_folder() / "models" / "templates"


def template_names():
    return sorted(path.stem for path in _folder().glob("*.jinja"))


def template(name):
    return (_folder() / f"{name}.jinja").read_text(encoding="utf-8")


def give_template(folder, source, *, has_tokens=True):
    """Give a checkpoint this chat template and, if `has_tokens`, a token for each marker in it."""
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if has_tokens:
        tokenizer.add_special_tokens(sorted(set(_SPECIAL.findall(source))))
        ordinary = sorted(set(_ORDINARY.findall(source)))
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ordinary])
    assert tokenizer.get_vocab_size() <= VOCAB_SIZE
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config.setdefault("bos_token", "<|endoftext|>")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def make_chat_checkpoint(folder, source, *, has_tokens=True, context=16384):
    """Save a tiny random model with this chat template. Its turns end with `<|im_end|>`."""
    make_checkpoint(folder, vocab_size=VOCAB_SIZE, max_position_embeddings=context)
    return give_template(folder, source, has_tokens=has_tokens)
