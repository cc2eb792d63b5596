"""Which checks there are, known without importing any of them."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from dataclasses import dataclass

from bedplate.plugin import SettingsError


@dataclass(frozen=True)
class Check:
    name: str
    function: str
    """`module:name` within `checks`."""
    promise: str
    where: str
    """What to look at when it fails."""
    is_alone: bool = False
    """It runs in a process that has not taken the device."""


# Neighbours share an engine where they can. `probe` needs a process that has no torch yet, and
# `compiles` an engine that has run nothing since its warm-up. `close` comes before the engine
# that takes all the memory, which would leave it none if that leaked.
_IN_ORDER = (
    Check(
        "probe",
        "probe:check_probe",
        "Probing imports neither torch nor an SDK",
        "the entry module's imports, and the hooks before bedplate_init_device",
    ),
    Check(
        "ops",
        "ops:check_ops",
        "Each op matches the reference, in each dtype and on awkward shapes",
        "the Ops that bedplate_ops returns",
    ),
    Check(
        "attention",
        "attention:check_attention",
        "Attention caches what it is given and matches the reference",
        "Ops.prepare and Ops.attention",
    ),
    Check(
        "compiles",
        "warm_up:check_compiles",
        "Nothing compiles after warm-up",
        "bedplate_warm_up, and how the runner chooses a graph for a step",
    ),
    Check(
        "cache",
        "cache:check_cache",
        "A write to one block touches no other",
        "the Cache that bedplate_allocate_cache returns",
    ),
    Check(
        "padding",
        "isolation:check_padding",
        "A step and its padding leave other blocks and random state alone",
        "how the runner and Ops.prepare pad: aim padding at cache.scratch_block",
    ),
    Check(
        "dummy-steps",
        "isolation:check_dummy_steps",
        "Dummy steps leave live blocks and random state alone",
        "what the runner and Ops.prepare do with a step that lives in the scratch block",
    ),
    Check(
        "graph",
        "graph:check_graph",
        "The wrapped model equals the eager one as the inputs change",
        "the Runner that bedplate_wrap_graph returns",
    ),
    Check(
        "invariance",
        "graph:check_invariance",
        "Logits do not depend on the batch, if the device says so",
        "Capabilities.batch_invariant, and kernels whose order of summing depends on the batch",
    ),
    Check(
        "generation",
        "generation:check_generation",
        "Generations match the reference through chunking, prefix hits and preemption",
        "state that the runner or the cache keeps between steps, and Cache.copy_states",
    ),
    Check(
        "warm-up",
        "warm_up:check_warm_up",
        "Warm-up is idempotent, resumes after a failure, and leaves blocks and random state alone",
        "bedplate_warm_up",
    ),
    Check(
        "models",
        "models:check_models",
        "Each kind of model matches the reference, or is refused",
        "the runner, and bedplate_adjust_config, which should refuse what the device cannot run",
    ),
    Check(
        "features",
        "features:check_features",
        "Each feature of a model that the plugins declare is computed",
        "Manifest.features, and the fields of the specs that the runner and the ops read",
    ),
    Check(
        "sampling",
        "features:check_sampling",
        "The device chooses the tokens that the host would, if it declares sampling",
        "Runner.sample and Ops.sample",
    ),
    Check(
        "adapters",
        "adapters:check_adapters",
        "Each sequence gets its own LoRA adapter, and none compiles, if adapters are declared",
        "Ops.prepare_adapters, Ops.write_slot, and where the runner calls Ops.select_adapters",
    ),
    Check(
        "images",
        "images:check_images",
        "An image's rows and positions reach its tokens, if images are declared",
        "Ops.fill, Ops.fill_end, Ops.embed_share, Batch.rope_rows and Step.last_visible",
    ),
    Check(
        "torch-models",
        "runners:check_torch_models",
        "A model in torch runs as its capture allows, if the plugins declare torch-models",
        "what the runner does with ModelSpec.capture, Ops.apply, and Ops.pack",
    ),
    Check(
        "sequence-ids",
        "runners:check_sequence_ids",
        "Sequences' ids and endings are heeded and passed on, if the plugins declare sequence-ids",
        "how the runner splits and pads a step, and what it keeps for each sequence",
    ),
    Check(
        "schemes",
        "schemes:check_schemes",
        "Quantised weights keep their published values, if the device takes them",
        "Ops.adopt, and Capabilities.schemes",
    ),
    Check(
        "state",
        "layers:check_state",
        "Recurrent state is reset on reuse, and untouched by padding and dummy steps",
        "the recurrent ops, Batch.runs, and how the runner pads: aim it at cache.scratch_slot",
    ),
    Check(
        "latent",
        "layers:check_latent",
        "Latent attention matches the reference, and its blocks can be read and written",
        "Ops.latent_attention and the Cache",
    ),
    Check(
        "encoder",
        "layers:check_encoder",
        "An encoder matches the reference, and has no cache",
        "Ops.encoder_attention and biased_attention, Batch.runs, and how the runner cuts or pads",
    ),
    Check(
        "capabilities",
        "capabilities:check_capabilities",
        "Each declared capability works, and each other is refused",
        "Device.capabilities, and the hooks that read the setting",
    ),
    Check(
        "sleep",
        "lifecycle:check_sleep",
        "Sleep frees the memory, and waking gives the same logits from new addresses",
        "Runner.release, Runner.restore, Runner.bind, Ops.export and Ops.adopt",
    ),
    Check(
        "swap",
        "lifecycle:check_swap",
        "A swapped-in model matches the reference, and a failed swap is rolled back",
        "what the Device keeps of the first config, Runner.release and Runner.restore",
    ),
    Check(
        "save",
        "lifecycle:check_save",
        "A sharded checkpoint loads to bit-identical logits, in each quantization",
        "Ops.export and Ops.adopt or, without them, Ops.unpack and Ops.pack",
    ),
    Check(
        "profile",
        "lifecycle:check_profile",
        "A profile holds the device's activities, timed within the engine's steps",
        "Device.profiler and Device.profiler_activities",
    ),
    Check(
        "close",
        "memory:check_close",
        "Closing frees the memory",
        "Cache.close, Runner.release, Runner.close, Device.close and module-level state",
    ),
    Check(
        "budget",
        "memory:check_budget",
        "The cache fits the budget, and the largest step then runs",
        "bedplate_determine_memory, bedplate_cache_cost and bedplate_allocate_cache",
    ),
    Check(
        "long-context",
        "models:check_long_context",
        "A long sequence in the highest blocks of a full-sized cache matches the reference",
        "the width of slot numbers and offsets, and limits on the length of a block table",
    ),
    Check(
        "ranks",
        "ranks:check_ranks",
        "Two tensor ranks, and two stages, match the reference",
        "Device.collective_backend, Ops.all_reduce, Ops.embed_share and Ops.fill",
        is_alone=True,
    ),
)
CHECKS = {check.name: check for check in _IN_ORDER}


def select_checks(names: Collection[str]) -> list[Check]:
    """Return these checks in the order in which they must run. No names means all."""
    for name in names:
        if name not in CHECKS:
            nearest = difflib.get_close_matches(name, CHECKS, n=1)
            advice = (
                f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(CHECKS)}."
            )
            raise SettingsError(f"There is no check named {name!r}. {advice}")
    return [check for check in _IN_ORDER if check.name in names or not names]
