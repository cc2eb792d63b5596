"""Where a model's files come from, and how a plugin presents a format of its own to the core."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from bedplate.plugin.config import Config
    from bedplate.plugin.model import Model
    from bedplate.plugin.quantized import QuantizedWeight
    from bedplate.plugin.runner import Progress
    from bedplate.plugin.spec import ModelSpec
    from bedplate.plugin.weights import PortableWeight, WeightSpec


@dataclass(frozen=True, kw_only=True)
class Repository:
    """The files that the user's `model` leads to, in a folder or on the hub."""

    name: str
    """What a message calls it."""
    folder: Path
    """Where a file lies, once it is fetched."""
    files: Collection[str]
    """Their paths within `folder`."""
    choice: str | None = None
    """The file that the user named, or what follows a colon after the repository's name."""

    def fetch(self, files: Collection[str], *, quietly: bool = False) -> None:
        """Download those of these files that are not here. Unless quiet, report the progress."""


class Remote(ABC):
    """A model or an adapter whose files are not at a path on this machine."""

    @abstractmethod
    def download(
        self,
        revision: str | None,
        read: Callable[[Repository], Checkpoint],
        vet: Callable[[Checkpoint], object],
        progress: Progress,
    ) -> Checkpoint:
        """Return what `read` makes of its `Repository`, with all its `files` here.

        Call `vet` before fetching those, since it raises for a model that cannot run.
        Raise `ModelError` if the files cannot be had.
        """


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """One tensor of a checkpoint, not yet read."""

    path: Path
    name: str
    """As transformers would call it."""
    shape: tuple[int, ...]
    """That of its values, whatever they are packed in."""
    dtype: str
    """As its format spells it, such as `BF16` or `Q4_K`."""
    read: Callable[[], Tensor | QuantizedWeight] = field(repr=False)
    """Its result may be a view of the file. Return a `QuantizedWeight` only for a matrix, or a
    stack of them. A device that takes that scheme then rounds none of its values."""
    is_decoded: bool = False
    """`read` gives the values even though `dtype` is not one of `F32`, `F16` and `BF16`."""
    is_weight: bool = False
    """`name` is that of a `WeightSpec`, and this is that whole weight, fused and in its order."""
    is_transposed: bool = False
    """`read` gives `shape` with its last two axes exchanged, as the format has them."""
    is_optional: bool = False
    """It is a bias of zeros, which the model may leave unused."""

    def __str__(self) -> str:
        return f"{self.name!r} in {self.path}"


@dataclass(frozen=True, kw_only=True)
class DescribedModel:
    """The class that runs a checkpoint, and its spec. Both are pickled for other processes."""

    model_class: type[Model]
    spec: ModelSpec


class Checkpoint(ABC):
    """A model's config and tensors. It is pickled for workers in other processes."""

    path: Path
    """The file or folder that messages and the plan name."""
    folder: Path
    """Holds `config.json`, the tokenizer and the like, as transformers saves them. Only the driver
    reads it, and `bedplate save` copies them."""
    scheme: str | None = None
    """The kernels that it was published for. A device that has this in `Capabilities.schemes` is
    offered each `QuantizedWeight` under that name, with its `extras`."""
    tensor_parallel_size: int | None = None
    """Set if its files are already cut among so many ranks. `read_shard` then gives the weights."""

    @abstractmethod
    def config(self) -> Mapping[str, Any]:
        """Return `config.json`, less any description of a quantisation that `tensors` undoes."""

    @abstractmethod
    def files(self) -> Sequence[Path]:
        """Return the files that decide the weights.

        The core downloads the missing ones once it has accepted the config, and watches them all
        for changes.
        """

    @abstractmethod
    def tensors(self) -> Sequence[StoredTensor]:
        """List the tensors as the files now are, without importing torch. Raise `ModelError`."""

    def biases(self) -> Collection[str]:
        """Name the biases that a quantiser may have added, if their files are there yet.

        Those that the architecture lacks become `ModelSpec.added_biases`.
        """
        return ()

    def read_shard(
        self, config: Config, specs: Sequence[WeightSpec]
    ) -> Mapping[str, Callable[[], PortableWeight]]:
        """Return a reader for each of this rank's weights, by its name in the whole model."""
        raise NotImplementedError

    def describe(self) -> Mapping[str, str]:
        """Return labelled facts for `bedplate plan`."""
        return {}
