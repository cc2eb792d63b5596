"""The experimental hooks: those that read a checkpoint, then those that a setting asks for."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bedplate.plugin.config import Config
from bedplate.plugin.experimental.adapter import AdapterCheckpoint
from bedplate.plugin.experimental.chat import Chat
from bedplate.plugin.experimental.checkpoint import (
    Checkpoint,
    DescribedModel,
    Remote,
    Repository,
    StoredTensor,
)
from bedplate.plugin.experimental.connector import KvConnector
from bedplate.plugin.experimental.drafter import Drafter
from bedplate.plugin.experimental.executor import Executor
from bedplate.plugin.experimental.pooling import PoolingConfig
from bedplate.plugin.experimental.tokenizer import LoadedTokenizer
from bedplate.plugin.experimental.vision import Vision
from bedplate.plugin.hookspecs import hookspec
from bedplate.plugin.model import Model
from bedplate.plugin.reply import ReplyFormat
from bedplate.plugin.runner import Progress
from bedplate.plugin.settings import Options
from bedplate.plugin.spec import ModelSpec
from bedplate.plugin.weights import PortableWeight, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor


@hookspec(firstresult=True)
def bedplate_remote(name: str) -> Remote | None:
    """Return what a name stands for, or None if it is not of the kind that this plugin fetches.

    Called in the driver, for a model or an adapter that is no path here. Make no request yet.
    """


@hookspec(firstresult=True)
def bedplate_checkpoint(repository: Repository) -> Checkpoint | None:
    """Return the model in these files, or None if they are not in this plugin's format.

    Called in the driver, before torch is imported. Fetch only what the config and the tokenizer
    need, so that a refusal costs little. The last answer is the core's own reader of safetensors:
    wrap the hook to decode the tensors that it lists. Saved checkpoints do not pass through here.
    Raise `ModelError` or `UnsupportedError` to refuse the files.
    """


@hookspec(firstresult=True)
def bedplate_describe_model(
    raw: Mapping[str, Any],
    tensors: Sequence[StoredTensor] | None,
    is_implemented: bool,
    options: Mapping[str, Options],
    may_import_torch: bool,
) -> DescribedModel | None:
    """Return the class and spec for a checkpoint, or None to leave it to `bedplate_models`.

    For a plugin that cannot list its architectures. Called in the driver, before torch is imported,
    and more than once for a model. `raw` is `config.json`, with `dtype` filled in. `tensors` is
    None before they are downloaded, and for a saved checkpoint. `is_implemented` says that a class
    from `bedplate_models` has this architecture: then answer only if the user's `options`, which
    are by plugin name, ask for it. Raise `ModelError` or `UnsupportedError` to refuse the model.
    `may_import_torch` says that the worker will be in this process, and that no plugin has to
    prepare for that import.
    """


@hookspec(firstresult=True)
def bedplate_pooling(model: ModelSpec, folder: Path) -> PoolingConfig | None:
    """Return how an embedding model makes its vectors, or None to leave that to the next plugin.

    Called in the driver. For a hub model it is also called before the weights are downloaded,
    so that a refusal costs little. Raise `ModelError` or `UnsupportedError` to refuse the files.
    """


@hookspec(firstresult=True)
def bedplate_tokenizer(folder: Path) -> LoadedTokenizer | None:
    """Return the checkpoint's tokenizer, or None if it has no files that this plugin reads.

    Called once for a model, in the driver, before the weights load. If no plugin answers, the
    model takes and gives only token ids. Raise `ModelError` for a damaged file.
    """


@hookspec(firstresult=True)
def bedplate_chat(
    config: Config, folder: Path, tokenizer: LoadedTokenizer, formats: Sequence[ReplyFormat]
) -> Chat | None:
    """Return what renders this model's conversations and parses its replies, or None.

    Called once for a model that has a tokenizer, in the driver, before the weights load.
    `formats` are the answers to `bedplate_reply_formats`, in the order in which to try them.
    Honour the `chat_template` setting.
    """


@hookspec(firstresult=True)
def bedplate_vision(config: Config, checkpoint: Checkpoint) -> Vision | None:
    """Return what reads and encodes this model's images, or None if the plugin cannot.

    Called for a model whose spec has `images`: in the driver, before torch is imported, and again
    in each worker. Text is served whatever the answer, so raise only from the `Vision`'s methods.
    """


@hookspec(firstresult=True)
def bedplate_adapter(repository: Repository) -> AdapterCheckpoint | None:
    """Return the LoRA adapter in these files, or None if they are not in this plugin's format.

    Called in the driver, on the thread that adds the adapter. Fetch only its config, so that a
    refusal costs little. Raise `ModelError` or `UnsupportedError` to refuse the files.
    """


@hookspec(firstresult=True)
def bedplate_calibrate(
    model: Model,
    texts: Sequence[Sequence[int]],
    read: Callable[[WeightSpec], Tensor],
    progress: Progress,
) -> Mapping[str, PortableWeight] | None:
    """Return better roundings of the quantised weights, by name, or None to leave it to others.

    Called on each rank of one replica, for a save with calibration. They are saved in place of the
    model's own, which must stay as they are. `texts` are token ids, and `read` gives a weight's
    values before quantising. Raise `UnsupportedError` to refuse the model or its settings.
    """


@hookspec(firstresult=True)
def bedplate_drafter(config: Config, checkpoint: Path) -> Callable[[], Drafter]:
    """Return a callable that makes the `Drafter` of one sequence: perhaps a `DrafterFactory`.

    Called once, in the driver, with the frozen config and before torch is imported. Only the
    plugin that the `speculative` setting names is asked. `checkpoint` is the model's folder or
    file. Raise `UnsupportedError` to refuse the model.
    """


@hookspec(firstresult=True)
def bedplate_executor(config: Config) -> Executor:
    """Return what places the workers.

    Called once, in the driver. Only the plugin that the `executor` setting names is asked.
    """


@hookspec(firstresult=True)
def bedplate_kv_connector(config: Config, checksum: str) -> KvConnector:
    """Return this rank's connector for one model. It lasts through sleeps.

    Called in each worker, after the weights load and before memory is measured and the cache is
    allocated. `checksum` covers the checkpoint's config and weights. Only the plugin that the
    `kv_connector` setting names is asked.
    """
