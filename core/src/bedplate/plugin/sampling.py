"""How a request wants its tokens chosen, and how a plugin can take part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from bedplate.plugin.validation import UserInput

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from tokenizers import Tokenizer

LogitsProcessor: TypeAlias = "Callable[[Sequence[int], NDArray[np.float32]], None]"
"""Takes the tokens generated so far and the next one's logits, `[vocab]`, which it changes in
place; `-inf` forbids a token. It is called once for each token, on the engine's thread.
An exception fails that request alone.
"""


class SamplingParams(UserInput):
    extra: dict[str, Any] = {}


@dataclass(frozen=True, kw_only=True)
class SequenceStart:
    """What a logits processor may need to know about its sequence."""

    prompt_token_ids: Sequence[int]
    end_token_ids: frozenset[int]
    """The tokens that end it."""
    vocab_size: int
    """The length of the logits, which may exceed the tokenizer's vocabulary."""
    tokenizer: Tokenizer | None
    """None if the checkpoint has none. It is shared: do not change it."""
