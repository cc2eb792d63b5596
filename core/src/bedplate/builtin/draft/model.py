"""`DraftModel`: the smaller model's engine, and greedy tokens from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bedplate import Engine
from bedplate.builtin.draft.options import DraftOptions
from bedplate.plugin import (
    BedplateError,
    Config,
    LogitsProcessor,
    Manifest,
    SamplingParams,
    SettingsError,
    hookimpl,
)

_CONTEXT = 2048
# Drafts pay only for a few sequences at a time, so the cache holds no more.
_SEQUENCES = 4
# Every draft computes the last, unfinished block again.
_BLOCK_SIZE = 16
# A family's sizes pad one vocabulary to different lengths.
_MOST_PADDING = 0.01
_STOP_ID = 0


class DraftModel:
    """It is a plugin of its own engine, to see each token's logits and to stop at any token."""

    manifest = Manifest(contract=1, name="draft-reader")

    def __init__(self, target: Config, checkpoint: Path) -> None:
        self.options = target.options(DraftOptions)
        self.context = 0
        """The most tokens that a prompt and its draft may have, or 0 while it is unloaded."""
        self._target, self._name = target, self.options.model or checkpoint
        self._engine: Engine | None = None
        self._vocab_size = 0
        self._processor: LogitsProcessor | None = None

    def load(self) -> None:
        try:
            self._engine = self._start_engine()
        except BedplateError as error:
            error.args = (f"The draft model {str(self._name)!r} cannot run. {error}",)
            raise
        config, wanted = self._engine.plan.config, self._target.model.vocab_size
        self._vocab_size, self.context = (
            config.model.vocab_size,
            min(config.max_model_len, _CONTEXT),
        )
        if "generate" not in self._engine.tasks:
            problem = "does not generate"
        elif abs(self._vocab_size - wanted) > _MOST_PADDING * wanted:
            problem = f"has {self._vocab_size:,} tokens, but the target has {wanted:,}"
        else:
            return
        self.unload()
        raise SettingsError(
            f"The draft model {str(self._name)!r} {problem}. "
            "Set draft.model to a smaller model of the target's family."
        )

    def unload(self) -> None:
        engine, self._engine, self.context = self._engine, None, 0
        if engine:
            engine.close()

    def extend(
        self, token_ids: Sequence[int], salt: str, limit: int, take: Callable[[int, float], bool]
    ) -> None:
        """Call `take` with each greedy token and its probability, until it returns False."""

        def read(generated: Sequence[int], logits: NDArray[np.float32]) -> None:
            logits[self._target.model.vocab_size :] = -np.inf
            best = int(logits.argmax())
            if not take(best, 1 / float(np.exp(logits - logits[best]).sum())):
                logits[_STOP_ID] = logits[best] + 1e9

        assert self._engine
        self._processor = read
        params = SamplingParams(
            max_tokens=limit,
            temperature=0,
            repetition_penalty=1,
            ignore_eos=True,
            stop_token_ids=(_STOP_ID,),
            cache_salt=salt,
        )
        last = self._vocab_size - 1
        self._engine.generate([[min(token, last) for token in token_ids]], params)

    @hookimpl
    def bedplate_logits_processor(self) -> LogitsProcessor | None:
        return self._processor

    def _start_engine(self) -> Engine:
        wanted = self.options.quantization
        if wanted == "auto":
            with suppress(SettingsError):  # A checkpoint that was saved quantised keeps that.
                return self._start_with("int8" if self.options.model else "int4")
        return self._start_with(None if wanted in ("auto", "none") else wanted)

    def _start_with(self, quantization: str | None) -> Engine:
        device = self.options.device
        of_device = self._target.plugin_options.get(device)
        given = of_device.model_dump(exclude_unset=True) if of_device else {}
        return Engine(
            self._name,
            plugins=[self],
            options={f"{device}.{name}": value for name, value in given.items()},
            reads_environment=False,
            device=device,
            disabled_plugins=self._target.settings.disabled_plugins,
            quantization=quantization,
            max_images=0,
            max_num_seqs=_SEQUENCES,
            block_size=_BLOCK_SIZE,
        )
