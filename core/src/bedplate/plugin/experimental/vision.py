"""Images: from a caller's file to spans of a prompt, and from a span's pixels to its rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from bedplate.plugin import Ops, Progress


@dataclass(frozen=True, kw_only=True)
class ImageSpan:
    """Neighbouring image tokens that are encoded together: a whole image, or one of its tiles."""

    key: bytes
    """A cryptographic hash of all that decides its rows. It keys the encoder and prefix caches."""
    height: int
    width: int
    """In tokens, which go line by line."""
    load: Callable[[], Any]
    """Returns what `ImageEncoder.encode` takes, which must pickle. It runs on a spare thread.

    So a request that waits need not hold its pixels.
    """

    @property
    def num_tokens(self) -> int:
        return self.height * self.width


@dataclass(frozen=True, kw_only=True)
class PromptImage:
    """One image of a conversation, as a prompt has it."""

    placeholder: str
    """What the chat template writes for an image."""
    text: str
    """What takes its place. It has a run of `ImageSpec.token_id` for each span."""
    spans: Sequence[ImageSpan]


class ImageEncoder(ABC):
    """A vision tower on one rank's device. The worker calls it between steps."""

    @abstractmethod
    def encode(self, pixels: Any) -> Tensor:
        """Return a span's rows: float32 on the host, `[1 + num_deep_layers, tokens, hidden]`."""

    @abstractmethod
    def warm_up(self, progress: Progress) -> int:
        """Run each shape that an image may be padded to, and return how many there are."""

    @abstractmethod
    def close(self) -> None:
        """Free its weights. No call follows."""


class Vision(ABC):
    """One model's way with images. Making it should cost nothing, since most requests have none."""

    cache_tokens: int
    """How many tokens' rows the encoder cache holds. No span has more."""
    encoder_bytes: int
    """What the encoder's weights and its largest pass take, which the memory budget reserves."""

    @abstractmethod
    def read(self, image: object) -> PromptImage:
        """Check and decode what a caller gave, or raise `RequestError`. Any thread may call it."""

    @abstractmethod
    def load_encoder(self, ops: Ops, buckets: Sequence[int]) -> ImageEncoder:
        """Load the tower, when first needed after a start or wake. See `Device.image_buckets`."""
