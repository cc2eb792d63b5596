"""The hooks, in the order in which they are called.

An implementation names only the arguments that it needs. Any plugin may put a pluggy wrapper
around any hook, but only the device itself answers `probe`, `init_device`, `ops`, `cache_cost`,
`determine_memory` and `allocate_cache`.

Every rank calls the hooks from `environment` to `warm_up`, with a `config.model` that describes its
own share. Ranks compute together, so each must run the same made-up steps as the others.

A `BedplateError` raised in a hook reaches the user as it is; any other exception, or an answer
of the wrong kind, becomes a `PluginError` that names the plugin.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from bedplate.plugin.cache import Cache
    from bedplate.plugin.config import Adjustment, Config, Placement
    from bedplate.plugin.device import Device, Probe
    from bedplate.plugin.memory import CacheCost, MemoryBudget, MemoryLimit
    from bedplate.plugin.model import Model
    from bedplate.plugin.ops import Ops
    from bedplate.plugin.reply import ReplyFormat
    from bedplate.plugin.runner import Progress, Runner, RunStep, WarmUp
    from bedplate.plugin.sampling import LogitsProcessor, SamplingParams, SequenceStart
    from bedplate.plugin.weights import SavedTensor, WeightSpec

PROJECT_NAME = "bedplate"
hookspec = pluggy.HookspecMarker(PROJECT_NAME)
hookimpl = pluggy.HookimplMarker(PROJECT_NAME)


@hookspec(firstresult=True)
def bedplate_probe() -> Probe:
    """Say whether this device plugin's hardware and SDK are on this machine.

    Answering it is what makes a plugin a device. It is called in the driver, for each device by
    itself, on machines of every kind: be quick, and import neither torch nor the SDK.
    If the device is absent, return that with the reason; do not raise.
    """


@hookspec
def bedplate_models() -> Mapping[str, type[Model]] | None:
    """Return model classes, by their name under `architectures` in `config.json`.

    Called in the driver, before torch is imported. A plugin's class replaces a built-in one of
    the same name.
    """


@hookspec
def bedplate_adjust_config(config: Config) -> Sequence[Adjustment] | None:
    """Return the settings that must change for this model, each with its reason.

    Called in the driver, before torch is imported, and again after every round that changed
    something, so each plugin sees the final config. Answer from `config` alone; asking for a value
    that is already set changes nothing. Offer a mere preference only where
    `config.is_default`. Plugins that keep undoing each other are an error.
    Raise `UnsupportedError` to refuse what no adjustment can mend.
    """


@hookspec
def bedplate_reply_formats() -> Sequence[ReplyFormat] | None:
    """Return ways in which models write their reasoning and tool calls.

    Called in the driver, for each model that is loaded. The first format whose signs the chat
    template has is used, and the built-in ones are tried last.
    """


@hookspec
def bedplate_environment(config: Config, placement: Placement) -> Mapping[str, str] | None:
    """Return the environment variables that must be set before torch is imported.

    Called first in each worker. They replace what is set, so leave out any that the user may
    choose. Two plugins that want different values for one variable are an error.
    """


@hookspec(firstresult=True)
def bedplate_init_device(config: Config, placement: Placement) -> Device:
    """Take the device for this worker. Every device plugin answers it.

    Called once in each worker, with the first model's config: the device outlasts a model swap.
    This is the first hook that may import torch and the SDK.
    Raise `DeviceError`, with the next step, if the device is busy or of the wrong kind.
    """


@hookspec(firstresult=True)
def bedplate_ops(
    config: Config, device: Device, fallback: Ops, weights: Sequence[WeightSpec]
) -> Ops | None:
    """Return the device's ops: a subclass of `Ops` that is given `fallback`.

    `fallback` is the plain-torch reference on `device.torch_device`; None means just that.
    `weights` are loaded next, through `Ops.pack`. Raise `UnsupportedError` to refuse one.
    """


@hookspec(firstresult=True)
def bedplate_wrap_graph(config: Config, device: Device, runner: Runner) -> Runner | None:
    """Return a `Runner` around `runner`, or None to leave it as it is.

    Called once for a model, after its weights load and before memory is measured, so whatever is
    allocated here is counted. There is no cache yet: it arrives by `Runner.bind`. Each plugin gets
    the previous result: the device first, then the named runners, then add-ons. A pluggy
    wrapper receives that from its `yield`. Honour `enforce_eager`; leave compiling to
    `bedplate_warm_up`.
    """


@hookspec(firstresult=True)
def bedplate_cache_cost(config: Config, device: Device) -> CacheCost | None:
    """Return the exact bytes that a cache for `config.model.layers` takes.

    The core divides the budget by it, and checks the allocated cache against it.
    None means the cost of the reference cache.
    Raise `UnsupportedError` for a kind of layer that the layout cannot hold.
    """


@hookspec(firstresult=True)
def bedplate_determine_memory(
    config: Config, device: Device, runner: Runner, weights_bytes: int, run_step: RunStep
) -> MemoryBudget:
    """Return the memory that the cache may take, itemised. Every device plugin answers it.

    `weights_bytes` is how much `Device.memory().used_bytes` rose while the weights loaded.
    `run_step()` runs the largest step, attention included, on a temporary cache that has only the
    scratch block: call it to measure the peak, unless you can compute it. Leave room for
    activations and graphs, and honour `memory_utilization`. The core applies
    `kv_cache_memory_bytes`, and reports a budget that is too small.
    Raise `DeviceError` if the measurement cannot be trusted.
    """


@hookspec
def bedplate_limit_memory(
    config: Config, device: Device, budget: MemoryBudget, cost: CacheCost
) -> MemoryLimit | None:
    """Return a ceiling on the cache's size, or None. The least one wins, across ranks too."""


@hookspec(firstresult=True)
def bedplate_allocate_cache(config: Config, device: Device, num_blocks: int) -> Cache | None:
    """Return a cache of `num_blocks` usable blocks, the scratch block, and any state slots.

    None means the reference cache, which has the plain layout. The device plugin, but no wrapper,
    is also asked for the temporary cache of `bedplate_determine_memory`, with `num_blocks` 0.
    Raise `OutOfMemoryError` if it does not fit.
    """


@hookspec
def bedplate_warm_up(
    config: Config,
    device: Device,
    runner: Runner,
    cache: Cache,
    run_step: RunStep,
    progress: Progress,
) -> WarmUp | None:
    """Compile or capture now, so that no request waits for it, and report what was done.

    Called last in a start or a wake, with the cache bound. `run_step(shapes)` runs a dummy step.
    It must be idempotent: a second call compiles nothing, and one after a failure finishes it.
    Leave live blocks and the host's random state alone. If `config.settings.warm_up` is off, only
    report what there is to do, and do each part when a step first needs it.
    """


@hookspec
def bedplate_logits_processor(
    params: SamplingParams, sequence: SequenceStart
) -> LogitsProcessor | None:
    """Return a processor for one sequence, or None if this request needs none of yours.

    Called in the submitting thread, once for each of a request's `n` sequences, before any of them
    runs. A request addresses a plugin through `params.extra[plugin name]`.
    Raise `RequestError` to refuse the request. Any other fault here fails the request too.
    """


@hookspec
def bedplate_shard_metadata(
    config: Config, tensors: Sequence[SavedTensor]
) -> Mapping[str, bytes] | None:
    """Return more files for a sharded checkpoint that is being saved: contents by plain name.

    Called once, in the driver, with the tensors of every rank. A name that is taken is an error.
    """
