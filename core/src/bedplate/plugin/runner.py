"""Runners turn steps into logits. Plugins stack them: graphs, foreign runtimes, observers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from bedplate.plugin.cache import Cache
    from bedplate.plugin.model import Model
    from bedplate.plugin.step import Sampled, SequenceShape, Step

RunnerT = TypeVar("RunnerT", bound="Runner")

MemoryTag = Literal["weights", "kv_cache"]

Progress: TypeAlias = Callable[[str, int, int], None]
"""Reports progress, as `progress(task, done, total)`.

Do not catch its exceptions: raising one is how the user cancels a start.
"""


class RunStep(Protocol):
    """Runs a dummy step through every runner, in the scratch block, and waits for the device."""

    def __call__(self, shapes: Sequence[SequenceShape] | None = None) -> None:
        """Run these sequences or, given none, the largest step that the settings allow."""


@dataclass(frozen=True, kw_only=True)
class WarmUp:
    """What one plugin did to warm up."""

    summary: str
    """Such as "compiled 54 buckets", or why nothing was done."""
    seconds: float = 0.0
    by: str = ""
    """The plugin's name. The core fills it in."""


class Runner:
    """Runs steps. Subclass it to wrap another runner, `inner`, to which the methods default.

    An override should also call `inner`, except that `run` need not.
    """

    def __init__(self, inner: Runner) -> None:
        self.inner = inner

    @property
    def model(self) -> Model:
        """The original model, under all the wrappers."""
        return self.inner.model

    def find(self, kind: type[RunnerT]) -> RunnerT:
        """Return the outermost runner of this class: this one, or one that it wraps.

        Hooks get the outermost runner, and a plugin finds its own with this. Raise `LookupError`
        if there is none.
        """
        runner: Runner | None = self
        while runner is not None and not isinstance(runner, kind):
            runner = getattr(runner, "inner", None)
        if runner is None:
            raise LookupError(f"no runner is a {kind.__qualname__}")
        return runner

    def run(self, step: Step) -> Tensor:
        """Return the logits of `step.rows`: `[rows, output_size]`, in order, on any device.

        A runner may split and pad the step, with padding aimed at the scratch block and slot.
        The result need only stay valid until the next call.
        """
        return self.inner.run(step)

    def sample(self, step: Step) -> Sampled:
        """Run a step, and choose its tokens on the device as `step.sampling` says.

        With the feature "sampling", the core calls this on the outermost runner in place of `run`.
        Each token must be the one that the host would choose, so leave a close call to the host.
        """
        return self.model.ops.sample(self.run(step), step.sampling)

    def bind(self, cache: Cache) -> None:
        """Use this cache from now on. Called before the first step, and for each new cache."""
        self.inner.bind(cache)

    def check_sleep(self) -> None:
        """Raise `UnsupportedError`, with the remedy, if the weights cannot be released.

        A swap then closes this runner instead of keeping it, and a rollback wraps the model anew.
        """
        self.inner.check_sleep()

    def release(self, tags: Collection[MemoryTag]) -> None:
        """Drop every reference to this memory, captured addresses too: it is about to be freed.

        `weights` covers the runner's own buffers too. Compiled code with no address in it may stay.
        """
        self.inner.release(tags)

    def restore(self, tags: Collection[MemoryTag]) -> None:
        """Resume using released memory, which is allocated again, perhaps at other addresses.

        Weights and cache come back in either order, and the cache's `bind` comes first. Once both
        are back, `bedplate_warm_up` is called again. If anything fails, a `release` follows.
        """
        self.inner.restore(tags)

    def describe(self) -> Mapping[str, str]:
        """Return labelled facts for `bedplate plan`. Add yours to those of `inner`."""
        return self.inner.describe()

    def counters(self) -> Mapping[str, int]:
        """Return running totals for `Engine.stats`, without waiting for the device.

        Add yours to those of `inner`. A runner that compiles or captures counts each graph under
        "compiles", those of warm-up included.
        """
        return self.inner.counters()

    def close(self) -> None:
        """Free what the runner holds. No call follows."""
        self.inner.close()
