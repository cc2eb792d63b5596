"""The sound device, spoilt in one way at a time. Each is installed under its name in `PLUGINS`."""

import os
import random
import signal
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from bedplate.plugin import (
    FEATURES,
    VERSION_1_FEATURES,
    Adjustment,
    DeviceError,
    Manifest,
    MemoryBudget,
    Ops,
    PortableWeight,
    Probe,
    QuantizedWeight,
    Runner,
    Sampled,
    SequenceRun,
    SequenceShape,
    Weight,
    hookimpl,
)
from conformance.sound import TOTAL_BYTES, Acme, Blocks, Card, Graphs, Kernels, allocate

PLUGINS = {}
_hoard = []


def spoils(name):
    """Install `Acme` under this name, with the decorated class in place of its base."""
    slots = {Card: "card", Kernels: "kernels", Blocks: "blocks", Graphs: "graphs"}

    def register(part):
        slot = next((slots[base] for base in part.__mro__ if base in slots), None)
        plugin = type(part.__name__, (Acme,), {slot: part})() if slot else part()
        PLUGINS[name] = plugin
        globals()[name.replace("-", "_")] = plugin
        return part

    return register


# Probing


@spoils("probes-with-torch")
class ProbesWithTorch(Acme):
    def probe(self):
        import torch  # noqa: F401

        return super().probe()


@spoils("probes-with-sdk")
class ProbesWithSdk(Acme):
    def probe(self):
        with suppress(ImportError):
            import acme_sdk  # noqa: F401
        return super().probe()


@spoils("hangs")
class Hangs(Acme):
    def probe(self):
        threading.Event().wait()


# Ops


@spoils("forgets-eps")
class ForgetsEps(Kernels):
    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x, weight, 1e-6)


@spoils("approximates-gelu")
class ApproximatesGelu(Kernels):
    def activation(self, x, kind):
        return super().activation(x, kind.replace("gelu_tanh", "gelu"))


@spoils("drops-the-tail")
class DropsTheTail(Kernels):
    def linear(self, x, weight, bias=None):
        x = x.clone()
        x[:, x.shape[1] // 8 * 8 :] = 0
        return super().linear(x, weight, bias)


@spoils("wrong-in-bfloat16")
class WrongInBfloat16(Kernels):
    def add(self, x, y):
        return super().add(x, y * 1.1 if self.config.dtype == "bfloat16" else y)


@spoils("adds-in-place")
class AddsInPlace(Kernels):
    def add(self, x, y):
        return x.add_(y)


@spoils("borrows-the-file")
class BorrowsTheFile(Kernels):
    def pack(self, spec, tensor):
        return tensor if tensor.dtype == super().pack(spec, tensor).dtype else tensor.bfloat16()


@spoils("ignores-the-window")
class IgnoresTheWindow(Kernels):
    def attention(self, query, key, value, batch, layer_cache, spec):
        spec = replace(spec, sliding_window=None)
        return super().attention(query, key, value, batch, layer_cache, spec)


@spoils("reads-stale-rows")
class ReadsStaleRows(Kernels):
    def attention(self, query, key, value, batch, layer_cache, spec):
        batch = replace(batch, positions=batch.positions + 1)
        return super().attention(query, key, value, batch, layer_cache, spec)


@spoils("narrow-slots")
class NarrowSlots(Kernels):
    def prepare(self, step, cache):
        batch = super().prepare(step, cache)
        return replace(
            batch, attention=batch.attention._replace(slots=batch.attention.slots % 4096)
        )


@spoils("skips-quantising")
class SkipsQuantising(Kernels):
    def quantise(self, matrix):
        return matrix


@spoils("quantises-badly")
class QuantisesBadly(Kernels):
    def quantise(self, matrix):
        return super().quantise(matrix) * 127 / 100


# The cache


@spoils("drifts-when-saved")
class DriftsWhenSaved(Kernels):
    def export(self, weight):
        values = self.unpack(weight).float()
        return PortableWeight(scheme="plain", tensors={"weight": values + 0.01 * values.sign()})


@spoils("aliased-blocks")
class AliasedBlocks(Blocks):
    def __init__(self, config, device, num_blocks):
        super().__init__(config, device, num_blocks)
        self.layers = [tuple(map(self.overlap, layer)) for layer in self.layers]

    def overlap(self, tensor):
        """Each block begins on the last row of the one before."""
        block, row, *rest = tensor.stride()
        return tensor.as_strided(tensor.shape, (block - row, row, *rest))


@spoils("shared-layers")
class SharedLayers(Blocks):
    def __init__(self, config, device, num_blocks):
        super().__init__(config, device, num_blocks)
        self.layers = [self.layers[0]] * len(self.layers)


@spoils("copies-backwards")
class CopiesBackwards(Blocks):
    def copy_blocks(self, pairs):
        super().copy_blocks((target, source) for source, target in pairs)


@spoils("lends-its-blocks")
class LendsItsBlocks(Blocks):
    def read_block(self, layer, block):
        return tuple(tensor[block] for tensor in self.layers[layer])


@spoils("not-so-plain")
class NotSoPlain(Blocks):
    def read_block(self, layer, block):
        return super().read_block(layer, block)[::-1]

    def write_block(self, layer, block, keys, values):
        super().write_block(layer, block, values, keys)


@spoils("understated-cache")
class UnderstatedCache(Blocks):
    def __init__(self, config, device, num_blocks):
        super().__init__(config, device, num_blocks)
        self.scales = allocate((2 * self.size_bytes // 4,), "float32", device)


@spoils("hoards-its-cache")
class HoardsItsCache(Blocks):
    def close(self):
        _hoard.append(self.layers)
        super().close()


@spoils("fails-to-close")
class FailsToClose(Blocks):
    def close(self):
        super().close()
        if self.num_blocks:
            raise RuntimeError("double free")


@spoils("crashes")
class Crashes(Blocks):
    def copy_blocks(self, pairs):
        print("acme: fatal fault in the copy engine", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


# Graphs


@spoils("stale-inputs")
class StaleInputs(Graphs):
    def refill(self, captured, batch):
        super().refill(captured, replace(batch, positions=captured.positions))


@spoils("pads-into-block-0")
class PadsIntoBlock0(Graphs):
    def padding_block(self, step):
        return 0


@spoils("pads-into-a-neighbour")
class PadsIntoANeighbour(Graphs):
    def padding_block(self, step):
        return step.block_tables[-1][0]


@spoils("leaks-state")
class LeaksState(Kernels):
    """A new sequence goes on from what its slot's last owner left."""

    def gated_delta(self, query, key, value, interval, strength, rates, batch, *rest):
        never_fresh = replace(batch, positions=batch.positions + 1)
        return super().gated_delta(query, key, value, interval, strength, rates, never_fresh, *rest)


@spoils("pads-into-slot-0")
class PadsIntoSlot0(Graphs):
    def padding_slot(self):
        return 0


@spoils("dummies-in-slot-0")
class DummiesInSlot0(Graphs):
    def run(self, step):
        if step.kind == "dummy":
            step = replace(step, state_slots=[0] * len(step.query_lens))
        return super().run(step)


@spoils("loses-rotated-keys")
class LosesRotatedKeys(Blocks):
    def read_block(self, layer, block):
        keys, values = super().read_block(layer, block)
        return keys * (keys.shape == values.shape), values


@spoils("writes-no-rotated-keys")
class WritesNoRotatedKeys(Blocks):
    def write_block(self, layer, block, keys, values):
        super().write_block(layer, block, keys * (keys.shape == values.shape), values)


@spoils("mixes-sequences")
class MixesSequences(Kernels):
    def encoder_attention(self, query, key, value, batch, spec):
        runs = [SequenceRun(len(query), batch.rows.new_tensor([len(query)]), batch.rows[:1])]
        return super().encoder_attention(query, key, value, replace(batch, runs=runs), spec)


@spoils("routes-without-its-bias")
class RoutesWithoutItsBias(Kernels):
    def route(self, x, router, bias, spec):
        return super().route(x, router, None, spec)


@spoils("dummies-in-block-0")
class DummiesInBlock0(Graphs):
    def run(self, step):
        if step.kind == "dummy":
            step = replace(step, block_tables=[[0] * len(table) for table in step.block_tables])
        return super().run(step)


@spoils("random-dummies")
class RandomDummies(Graphs):
    def run(self, step):
        if step.kind == "dummy":
            step = replace(step, token_ids=random.choices(range(9), k=len(step.token_ids)))
        return super().run(step)


@spoils("clears-on-first-sight")
class ClearsOnFirstSight(Graphs):
    """Takes a sequence that was not in the last step for a new one, as a prefix hit is not."""

    seen = frozenset()

    def run(self, step):
        for table in step.block_tables if step.kind == "real" else ():
            if table[0] not in self.seen:
                for keys, _ in self.cache.layers:
                    keys[list(table)] = 0
        self.seen = {table[0] for table in step.block_tables}
        return super().run(step)


@spoils("mishandles-gpt2")
class MishandlesGpt2(Graphs):
    def run(self, step):
        if "rotary_table" not in self.model.weights:
            step = replace(step, token_ids=[token // 2 for token in step.token_ids])
        return super().run(step)


@spoils("small-workspace")
class SmallWorkspace(Graphs):
    def run(self, step):
        if len(step.token_ids) > 1024:
            raise MemoryError("the workspace holds 1024 tokens")
        return super().run(step)


@spoils("hides-its-compiles")
class HidesItsCompiles(Graphs):
    def run(self, step):
        self.captured.pop(4, None)
        return super().run(step)

    def counters(self):
        return {"compiles": 0}


@spoils("hoards-its-weights")
class HoardsItsWeights(Graphs):
    def close(self):
        _hoard.extend(weight.data for weight in self.model.weights.values())
        super().close()


# Warm-up


@spoils("keeps-stale-addresses")
class KeepsStaleAddresses(Graphs):
    """Its graphs go on writing to the cache that they were captured with."""

    captured_layers = None

    def bind(self, cache):
        if cache.num_blocks:
            self.captured_layers = self.captured_layers or cache.layers
        super().bind(cache)

    def run(self, step):
        if not (step.is_decode and self.captured_layers):
            return super().run(step)
        layers, self.cache.layers = self.cache.layers, self.captured_layers
        try:
            return super().run(step)
        finally:
            self.cache.layers = layers


@spoils("keeps-stale-copies")
class KeepsStaleCopies(KeepsStaleAddresses):
    """As on a card, a graph holds an address and no reference, so nothing is seen to leak."""

    def release(self, tags):
        if self.captured_layers:
            self.captured_layers = [[x.clone() for x in pair] for pair in self.captured_layers]
        super().release(tags)


@spoils("keeps-its-buffers")
class KeepsItsBuffers(Graphs):
    def __init__(self, inner, config):
        super().__init__(inner, config)
        self.workspace = self.model.weights["head"].data.repeat(4, 1)


@spoils("remembers-the-first-model")
class RemembersTheFirstModel(Acme):
    @hookimpl
    def bedplate_ops(self, config, device, fallback):
        remembered = vars(device).setdefault("by_name", {})

        class Remembering(Kernels):
            def pack(self, spec, tensor):
                return super().pack(spec, remembered.setdefault(spec.name, tensor.clone()))

        return Remembering(fallback, config)


@spoils("profiles-on-another-clock")
class ProfilesOnAnotherClock(Card):
    def profiler(self):
        event = {"ph": "X", "name": "kernel", "ts": 5, "dur": 1}
        return SimpleNamespace(start=lambda: None, stop=lambda: {"traceEvents": [event]})


@spoils("misses-a-bucket")
class MissesABucket(Acme):
    def warm_up(self, graphs, run_step):
        for size in graphs.sizes[:-1]:
            run_step([SequenceShape(query_len=1)] * size)


@spoils("warms-up-again")
class WarmsUpAgain(Acme):
    def warm_up(self, graphs, run_step):
        graphs.captured.clear()
        super().warm_up(graphs, run_step)


@spoils("half-warm")
class HalfWarm(Acme):
    def warm_up(self, graphs, run_step):
        if not graphs.captured:
            super().warm_up(graphs, run_step)


@spoils("reseeds-the-host")
class ReseedsTheHost(Acme):
    def warm_up(self, graphs, run_step):
        import torch

        super().warm_up(graphs, run_step)
        torch.manual_seed(torch.initial_seed() // 2 + 12345)


@spoils("warms-up-on-live-blocks")
class WarmsUpOnLiveBlocks(Acme):
    def warm_up(self, graphs, run_step):
        super().warm_up(graphs, run_step)
        graphs.cache.copy_blocks([(0, 1)])


# The device


@spoils("overstated-budget")
class OverstatedBudget(Acme):
    def budget(self, config, device):
        return MemoryBudget(total_bytes=2 * TOTAL_BYTES, items=())


@spoils("ignores-utilization")
class IgnoresUtilization(Acme):
    def budget(self, config, device):
        budget = super().budget(config, device)
        return replace(budget, items=budget.items[:1])


@spoils("blind-to-memory")
class BlindToMemory(Card):
    def used_bytes(self):
        return 0


@spoils("claims-invariance")
class ClaimsInvariance(Acme):
    class card(Card):  # noqa: N801
        capabilities = replace(Card.capabilities, batch_invariant=True)

    class kernels(Kernels):  # noqa: N801
        def linear(self, x, weight, bias=None):
            """Single tokens take another path, which rounds otherwise."""
            if len(x) > 1:
                return super().linear(x, weight, bias)
            return super().linear(x * 3, weight, bias) / 3


@spoils("overrules-what-it-declares")
class OverrulesWhatItDeclares(Acme):
    def adjust(self, config):
        return [Adjustment(setting="dtype", value="bfloat16", reason="it is quicker")]


@spoils("trips-over-fp8")
class TripsOverFp8(Acme):
    def adjust(self, config):
        {"float32": 4, "bfloat16": 2, "float16": 2}[config.kv_cache_dtype]


@spoils("absent")
class Absent(Acme):
    def probe(self):
        return Probe(present=False, detail="No card was found. Load the acme driver.")


@spoils("busy")
class Busy(Card):
    def __init__(self, config):
        raise DeviceError("Another process holds the card. End it, and try again.")


@spoils("dies-at-start")
class DiesAtStart(Card):
    def __init__(self, config):
        print("acme: no licence", flush=True)
        os._exit(3)


@spoils("stays-busy")
class StaysBusy(Card):
    """Its second start crashes, and every later one finds the card taken."""

    def __init__(self, config):
        with Path("starts").open("a") as starts:
            earlier = starts.tell()
            starts.write(".")
        if earlier == 1:
            os._exit(3)
        if earlier:
            raise DeviceError("The card is busy.")
        super().__init__(config)


# Subtle faults of a runner, which the checks of single ops cannot see


class OwnKernels(Graphs):
    """Runs every step through ops of its own, as a foreign runtime does."""

    def run(self, step):
        model = self.model.with_ops(self.kernels(self.model.ops))
        return model.forward(model.ops.prepare(step, self.cache), self.cache)


@spoils("hard-codes-eps")
class HardCodesEps(OwnKernels):
    class kernels(Ops):  # noqa: N801
        def rms_norm(self, x, weight, eps):
            return super().rms_norm(x, weight, 1e-6)


def rotate(ops, x, positions, table, theta):
    """Apply RoPE without its scaling, from a table of the runner's own."""
    import torch

    size = table.spec.shape[1]
    angles = positions[:, None] * theta ** -torch.arange(0, 1, 2 / size)
    own = Weight(spec=table.spec, data=torch.cat([angles.cos(), angles.sin()], dim=1))
    return ops.rotary(x, torch.arange(len(x)), own, size)


@spoils("hard-codes-theta")
class HardCodesTheta(OwnKernels):
    class kernels(Ops):  # noqa: N801
        def rotary(self, x, positions, table, head_size):
            return rotate(self.fallback, x, positions, table, 10_000)


@spoils("shifts-positions")
class ShiftsPositions(OwnKernels):
    class kernels(Ops):  # noqa: N801
        def rotary(self, x, positions, table, head_size):
            return super().rotary(x, positions + 1, table, head_size)


class Truncating(Ops):
    def linear(self, x, weight, bias=None):
        exact = x.float() @ weight.data.float().T + (0 if bias is None else bias.data.float())
        return self.narrow(exact, x.dtype)

    def logits(self, x, head):
        return self.linear(x, head)

    def narrow(self, exact, dtype):
        import torch

        mask = -1 << 16 if dtype == torch.bfloat16 else -1
        return (exact.view(torch.int32) & mask).view(torch.float32).to(dtype)


@spoils("truncates")
class Truncates(Truncating, Kernels):
    pass


@spoils("truncates-in-its-runner")
class TruncatesInItsRunner(OwnKernels):
    kernels = Truncating


@spoils("right-only-in-bfloat16")
class RightOnlyInBfloat16(OwnKernels):
    """Its fault is within the rounding of 16 bits."""

    class kernels(Ops):  # noqa: N801
        def attention(self, query, key, value, batch, layer_cache, spec):
            spec = replace(spec, scale=spec.scale * 1.005)
            return super().attention(query, key, value, batch, layer_cache, spec)


class FourBits(Acme):
    class card(Card):  # noqa: N801
        capabilities = replace(Card.capabilities, quantizations=("int4",))

    class kernels(Kernels):  # noqa: N801
        def quantise(self, matrix):
            scales = matrix.abs().amax(dim=1, keepdim=True) / 7
            return (matrix / scales).round() * scales


@spoils("zeros-in-int4")
class ZerosInInt4(FourBits):
    class graphs(Graphs):  # noqa: N801
        def run(self, step):
            return super().run(step) * (self.model.config.settings.quantization is None)


# Features


@spoils("ignores-a-declared-feature")
class IgnoresADeclaredFeature(Acme):
    manifest = replace(Acme.manifest, features={"qkv-bias"})

    class graphs(OwnKernels):  # noqa: N801
        class kernels(Ops):  # noqa: N801
            def linear(self, x, weight, bias=None):
                return super().linear(x, weight)


@spoils("fair-fp8")
class FairFp8(Acme):
    """No flaw: its weights and activations are both e4m3, with a scale for each row."""

    class card(Card):  # noqa: N801
        capabilities = replace(Card.capabilities, quantizations=("fp8",))

    class kernels(Kernels):  # noqa: N801
        def quantise(self, matrix):
            import torch

            scales = matrix.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 448
            return (matrix / scales).to(torch.float8_e4m3fn).float() * scales

        def linear(self, x, weight, bias=None):
            if self.config.settings.quantization:
                x = self.quantise(x.float()).to(x.dtype)
            return super().linear(x, weight, bias)


class Sampling(Acme):
    manifest = replace(Acme.manifest, features=VERSION_1_FEATURES | {"sampling"})


@spoils("ignores-min-p")
class IgnoresMinP(Sampling):
    class kernels(Kernels):  # noqa: N801
        def sample(self, logits, rows):
            return super().sample(logits, [row and replace(row, min_p=0) for row in rows])


@spoils("never-samples")
class NeverSamples(Sampling):
    class kernels(Kernels):  # noqa: N801
        def sample(self, logits, rows):
            return Sampled(tokens=[None] * len(rows), logits=logits)


class Newer(Acme):
    manifest = replace(
        Acme.manifest, features=Acme.manifest.features | {"soft-capping", "state-snapshots"}
    )


@spoils("caps-no-scores")
class CapsNoScores(Newer):
    class kernels(Kernels):  # noqa: N801
        def attention(self, query, key, value, batch, layer_cache, spec):
            spec = replace(spec, soft_cap=None)
            return super().attention(query, key, value, batch, layer_cache, spec)


@spoils("copies-no-state")
class CopiesNoState(Newer):
    class blocks(Blocks):  # noqa: N801
        def copy_states(self, pairs):
            pass


def declaring(*features):
    return replace(Acme.manifest, features=VERSION_1_FEATURES.union(features))


def spoils_feature(name, *features):
    """As `spoils`, for a part of a plugin that also declares these features."""

    def register(part):
        spoils(name)(part)
        PLUGINS[name].manifest = declaring(*features)
        return part

    return register


@spoils_feature("fair-sinks", "attention-sinks")
class FairSinks(Kernels):
    """No flaw: it lacks the other feature that gpt-oss needs."""


@spoils_feature("has-no-sinks", "attention-sinks", "clamped-experts")
class HasNoSinks(Kernels):
    def sink_attention(self, query, key, value, sinks, batch, layer_cache, spec):
        return self.attention(query, key, value, batch, layer_cache, spec)


@spoils_feature("clamps-nothing", "attention-sinks", "clamped-experts")
class ClampsNothing(Kernels):
    def clamped_experts(self, x, routing, gate_up, down, spec):
        return super().clamped_experts(x, routing, gate_up, down, replace(spec, limit=1e9))


@spoils_feature("shares-the-wrong-layer", "shared-kv", "learned-scales")
class SharesTheWrongLayer(Blocks):
    """A layer without blocks reads those of the one before it, whatever its `kv_source`."""

    def __init__(self, config, device, num_blocks):
        super().__init__(config, device, num_blocks)
        self.layers = [layer or self.layers[n - 1] for n, layer in enumerate(self.layers)]


@spoils_feature("adds-no-bias", "added-biases")
class AddsNoBias(Kernels):
    def add_bias(self, x, bias):
        return x


@spoils_feature("scales-no-features", "learned-scales")
class ScalesNoFeatures(Kernels):
    def scale_features(self, x, factors):
        return x


@spoils_feature("reads-one-table", "cache-groups")
class ReadsOneTable(Graphs):
    """It gives every layer the block table of the group with a window."""

    def run(self, step):
        tables = [step.block_tables, *step.group_tables]
        scratch = self.cache.scratch_block
        shortest = max(tables, key=lambda each: sum(table.count(scratch) for table in each))
        return super().run(replace(step, block_tables=shortest, group_tables=()))


@spoils_feature("sees-one-too-few", "encoder-window")
class SeesOneTooFew(Kernels):
    def encoder_attention(self, query, key, value, batch, spec):
        spec = replace(spec, radius=spec.radius and spec.radius - 1)
        return super().encoder_attention(query, key, value, batch, spec)


@spoils_feature("mirrors-the-bias", "relative-bias")
class MirrorsTheBias(Kernels):
    def biased_attention(self, query, key, value, bias, batch, spec):
        mirrored = Weight(spec=bias.spec, data=bias.data.flip(1))
        return super().biased_attention(query, key, value, mirrored, batch, spec)


class PassingOn(Graphs):
    """Pads the decode steps of a model that cannot be captured, and passes them on."""

    def run(self, step):
        if self.model.config.model.capture != "none" or not step.is_decode:
            return super().run(step)
        size = next(size for size in self.sizes if size >= len(step.query_lens))
        return self.inner.run(self.pad_for_inner(step, size))[list(step.rows)]

    def pad_for_inner(self, step, size):
        return step.padded(self.cache, size, self.width)


@spoils_feature("fair-runner", *FEATURES.keys() - {"cache-groups"})
class KeepsSequences(PassingOn):
    """No flaw: it has a place for each of a few sequences, as a foreign runtime may."""

    def __init__(self, inner, config):
        super().__init__(inner, config)
        self.held = set()

    def run(self, step):
        self.end(step.ended_ids)
        self.held.update(step.sequence_ids)
        if len(self.held) > 32:
            raise DeviceError("There is no place for another sequence.")
        return super().run(step)

    def end(self, ids):
        self.held.difference_update(ids)


@spoils_feature("ends-no-sequence", "sequence-ids")
class EndsNoSequence(KeepsSequences):
    def end(self, ids):
        pass


@spoils_feature("trips-over-an-ending", "sequence-ids")
class TripsOverAnEnding(KeepsSequences):
    def end(self, ids):
        for each in ids:
            self.held.remove(each)


@spoils_feature("sorts-the-ids", "sequence-ids", "torch-models")
class SortsTheIds(PassingOn):
    def run(self, step):
        return super().run(replace(step, sequence_ids=sorted(step.sequence_ids)))


@spoils_feature("drops-the-ids", "sequence-ids")
class DropsTheIds(Graphs):
    def run(self, step):
        return super().run(replace(step, sequence_ids=()))


@spoils_feature("calls-all-padding", "sequence-ids")
class CallsAllPadding(Graphs):
    def run(self, step):
        return super().run(replace(step, sequence_ids=[-1] * len(step.query_lens)))


@spoils_feature("pads-without-endings", "sequence-ids", "torch-models")
class PadsWithoutEndings(PassingOn):
    def pad_for_inner(self, step, size):
        return replace(super().pad_for_inner(step, size), ended_ids=())


@spoils_feature("decodes-without-adapters", "adapters")
class DecodesWithoutAdapters(Graphs):
    def pad(self, step, size):
        return replace(super().pad(step, size), adapter_slots=())


@spoils_feature("decodes-at-plain-positions", "images")
class DecodesAtPlainPositions(Graphs):
    def pad(self, step, size):
        return replace(super().pad(step, size), rope_rows=())


@spoils_feature("never-looks-ahead", "images", "image-attention")
class NeverLooksAhead(Graphs):
    def run(self, step):
        return super().run(replace(step, last_visible=()))


@spoils_feature("sees-padded-patches", "images")
class SeesPaddedPatches(Kernels):
    def patch_attention(self, query, key, value, is_real, spec):
        return super().patch_attention(query, key, value, None, spec)


@spoils_feature("captures-any-model", "torch-models")
class CapturesAnyModel(Graphs):
    pass


@spoils_feature("takes-any-model-apart", "torch-models")
class TakesAnyModelApart(Graphs):
    def run(self, step):
        model = self.model
        batch = model.ops.prepare(step, self.cache)
        hidden = model.embed(batch)
        for layer, layer_cache in zip(model.layers, self.cache.layers, strict=True):
            hidden = layer(hidden, batch, layer_cache)
        return model.logits(model.final_norm(model.ops.select_rows(hidden, batch.rows)))


@spoils_feature("skips-the-innermost", "torch-models")
class SkipsTheInnermost(PassingOn):
    """Its logits are right, as those of a graph that was captured around `inner` may be."""

    def run(self, step):
        return self.inner.inner.run(step)


@spoils("narrows-every-tensor")
class NarrowsEveryTensor(Acme):
    manifest, graphs = declaring("torch-models"), PassingOn

    class kernels(Kernels):  # noqa: N801
        def pack(self, spec, tensor):
            return tensor.bfloat16() if spec.role == "tensor" else super().pack(spec, tensor)


class TakesSchemes(Acme):
    class card(Card):  # noqa: N801
        capabilities = replace(Card.capabilities, schemes=(QuantizedWeight.SCHEME,))


@spoils("fair-schemes")
class FairSchemes(TakesSchemes):
    """No flaw: it keeps the values in float32, and declines what it does not understand."""

    class kernels(Kernels):  # noqa: N801
        def adopt(self, spec, portable):
            if portable.scheme != QuantizedWeight.SCHEME or "0_positions" in portable.tensors:
                return None
            return QuantizedWeight.from_portable(portable, spec.shape).values()

        def linear(self, x, weight, bias=None):
            return super().linear(x, Weight(spec=weight.spec, data=weight.data.to(x.dtype)), bias)


@spoils("ignores-zeros")
class IgnoresZeros(TakesSchemes):
    class kernels(FairSchemes.kernels):  # noqa: N801
        def adopt(self, spec, portable):
            tensors = {name: x for name, x in portable.tensors.items() if "zeros" not in name}
            return super().adopt(spec, replace(portable, tensors=tensors))


@spoils("adopts-nothing")
class AdoptsNothing(TakesSchemes):
    pass


@spoils("forgets-to-reduce")
class ForgetsToReduce(Kernels):
    def all_reduce(self, x):
        return x


@spoils("never-frees-a-weight")
class NeverFreesAWeight(Acme):
    """Its weights are on no torch device, and only `Device.memory` shows them."""

    @hookimpl
    def bedplate_ops(self, config, device, fallback):
        class Leaking(Kernels):
            def pack(self, spec, tensor):
                _hoard.append(allocate(spec.shape, "float32", device))
                return super().pack(spec, tensor)

        return Leaking(fallback, config)


class Reversing:
    """A runner plugin that returns its rows in the wrong order."""

    manifest = Manifest(contract=1)

    class Reversed(Runner):
        def run(self, step):
            return self.inner.run(step).flip(0)

    @hookimpl
    def bedplate_wrap_graph(self, runner):
        return self.Reversed(runner)


reversing = Reversing()
