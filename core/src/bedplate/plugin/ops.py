"""The operations that models are written against."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from bedplate.plugin.cache import Cache
    from bedplate.plugin.spec import (
        Activation,
        AttentionSpec,
        EncoderAttentionSpec,
        ExpertsSpec,
        GatedDeltaSpec,
        LatentAttentionSpec,
        Mamba2Spec,
        RecurrentSpec,
        ShortConvSpec,
    )
    from bedplate.plugin.step import Batch, RowSampling, Sampled, Step
    from bedplate.plugin.weights import PortableWeight, Weight, WeightSpec


class Ops:
    """A device's kernels. Override the ops that it does better; the rest go to `fallback`.

    Activations are `[tokens, features]` on the device, with heads side by side in the features.
    Their dtype is the one that `embed` returns. They may be views whose rows are not adjacent.
    No op changes its arguments, except that those with a `layer_cache` write to it.

    Ops that share data are replaced together: `prepare` with the cache and the ops that take a
    batch, and the packing of a role with the ops that read it. The reference's recurrent ops work
    for any device that fills `Batch.runs` and keeps those layers' state in the plain layout.
    """

    def __init__(self, fallback: Ops) -> None:
        self.fallback = fallback

    def describe(self) -> Mapping[str, str]:
        """Return labelled facts for `bedplate plan`, such as which kernels run."""
        return self.fallback.describe()

    def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
        """Return the weight in the device's own form, quantised if the settings say so.

        `tensor` is on the host, in the checkpoint's dtype, and may be a view of the file:
        copy it. Weights are packed one at a time, so the model is never in memory twice.
        """
        return self.fallback.pack(spec, tensor)

    def unpack(self, weight: Weight) -> Tensor:
        """Return the values that the device computes with, as a host tensor of `spec.shape`."""
        return self.fallback.unpack(weight)

    def drop(self, weight: Weight) -> None:
        """Free what `pack` or `adopt` made, if letting go of `weight.data` is not enough.

        Called once for each such result, after the runners have released the weights.
        """
        self.fallback.drop(weight)

    def export(self, weight: Weight) -> PortableWeight | None:
        """Return host copies from which `adopt` rebuilds this weight exactly, for sleep and saving.

        Return None if packing what `unpack` returns is exact. Quantising twice may not be.
        """
        return self.fallback.export(weight)

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> Any | None:
        """Return the device's own form of an exported weight, perhaps from another kind of device.

        Return None if `pack` would choose another scheme. Get the tensors with
        `PortableWeight.tensor`, which checks them, and copy them: they may be views of a file.
        """
        return self.fallback.adopt(spec, portable)

    def prepare(self, step: Step, cache: Cache) -> Batch:
        """Put a step on the device. Do here all that depends on its values, not just its shape."""
        return self.fallback.prepare(step, cache)

    def prepare_adapters(self, slots: Sequence[int], rows: Sequence[int]) -> tuple[Tensor, ...]:
        """Return `Batch.adapters`, given each token's slot or -1, and the wanted rows.

        The reference makes a mask of the slots for each. Without the feature, it makes nothing.
        """
        return self.fallback.prepare_adapters(slots, rows)

    def select_adapters(self, batch: Batch) -> None:
        """Have `embed`, `linear` and `logits` apply this batch's adapters, until the next call.

        With the feature "adapters", `Model.forward` calls it first. So must a runner that calls
        the layers itself.
        """
        self.fallback.select_adapters(batch)

    def add_adapters(self, y: Tensor, x: Tensor, weight: Weight) -> Tensor:
        """Return `y`, plus what each row's adapter makes of `x`. It ends a device's own product."""
        return self.fallback.add_adapters(y, x, weight)

    def write_slot(self, weight: Weight, slot: int, matrix: Tensor) -> None:
        """Copy a float32 host matrix to one of an adapter weight's slots, in place, as `fill`."""
        self.fallback.write_slot(weight, slot, matrix)

    def embed(self, ids: Tensor, table: Weight) -> Tensor:
        """Return the table's rows at `ids`, which is `batch.token_ids` or `batch.positions`."""
        return self.fallback.embed(ids, table)

    def embed_share(self, ids: Tensor, table: Weight, first_id: int) -> Tensor:
        """As `embed`, for a table of the ids from `first_id` on. Other ids get rows of zeros."""
        rows = ids - first_id
        is_ours = (rows >= 0) & (rows < table.spec.shape[0])
        return self.embed(rows * is_ours, table) * is_ours[:, None]

    def fill(self, inflow: Weight, rows: Tensor) -> None:
        """Copy float32 host rows to the start of `inflow`, in place: graphs hold its address."""
        self.fallback.fill(inflow, rows)

    def fill_end(self, table: Weight, rows: Tensor) -> None:
        """As `fill`, but to all the rows at a rotary table's end that are kept for images."""
        self.fallback.fill_end(table, rows)

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        """Return `x @ weight.T + bias`."""
        return self.fallback.linear(x, weight, bias)

    def stacked_linear(self, x: Tensor, stack: Weight) -> Tensor:
        """Cut the features into a part for each matrix, and return their products side by side."""
        return self.fallback.stacked_linear(x, stack)

    def route(self, x: Tensor, router: Weight, bias: Weight | None, spec: ExpertsSpec) -> Tensor:
        """Return `[tokens, experts]`: each chosen expert's score, and zero for the others.

        Scores are `spec.scoring` of `x @ router.T`, in float32. The parameter `bias` is added to
        them only for ranking groups and experts. With `spec.limit` it is added to the product.
        """
        return self.fallback.route(x, router, bias, spec)

    def experts(
        self,
        x: Tensor,
        routing: Tensor,
        gate_up: Weight,
        down: Weight,
        activation: Activation,
        spec: ExpertsSpec,
    ) -> Tensor:
        """Return the sum of each expert's gated MLP, times its share in what `route` returned."""
        return self.fallback.experts(x, routing, gate_up, down, activation, spec)

    def clamped_experts(
        self,
        x: Tensor,
        routing: Tensor,
        gate_up: tuple[Weight, Weight],
        down: tuple[Weight, Weight],
        spec: ExpertsSpec,
    ) -> Tensor:
        """As `experts`, but each stack is paired with a parameter of biases, and the gating is:

        gate, up = min(gate, spec.limit), clamp(up, -spec.limit, spec.limit)
        gate * sigmoid(spec.gate_slope * gate) * (up + 1)
        """
        return self.fallback.clamped_experts(x, routing, gate_up, down, spec)

    def logits(self, x: Tensor, head: Weight) -> Tensor:
        """Return `x @ head.T`, as `[rows, vocab]`."""
        return self.fallback.logits(x, head)

    def sample(self, logits: Tensor, rows: Sequence[RowSampling | None]) -> Sampled:
        """Choose each row's token, for the feature "sampling". The reference needs float64."""
        return self.fallback.sample(logits, rows)

    def rms_norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        """Return `x / sqrt(mean(x²) + eps) * weight`, over each run of `len(weight)` features.

        So a weight as long as one head normalises every head by itself.
        """
        return self.fallback.rms_norm(x, weight, eps)

    def grouped_rms_norm(self, x: Tensor, weight: Weight, eps: float, groups: int) -> Tensor:
        """As `rms_norm`, but `weight` is a parameter, and each run has `groups` separate means."""
        return self.fallback.grouped_rms_norm(x, weight, eps, groups)

    def layer_norm(self, x: Tensor, weight: Weight, bias: Weight, eps: float) -> Tensor:
        """Return `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, over the features."""
        return self.fallback.layer_norm(x, weight, bias, eps)

    def rotary(self, x: Tensor, positions: Tensor, table: Weight, head_size: int) -> Tensor:
        """Rotate each head by its token's row of the table, which is `size` wide.

        Feature `i` pairs with `i + size / 2` (NeoX style). Features from `size` on pass through.
        """
        return self.fallback.rotary(x, positions, table, head_size)

    def rotate_heads(
        self, parts: Sequence[Tensor], batch: Batch, table: Weight, head_size: int
    ) -> Sequence[Tensor]:
        """Return `rotary` of each part, such as a query and a key, at the batch's positions.

        A device overrides it to rotate them together, by rows that it looks up once a step.
        """
        rows = batch.positions if batch.rope_rows is None else batch.rope_rows
        return [self.rotary(x, rows, table, head_size) for x in parts]

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: Batch,
        layer_cache: Any,
        spec: AttentionSpec,
    ) -> Tensor:
        """Cache the keys and values, then attend causally over each token's own sequence.

        `layer_cache` is this layer's entry in `Cache.layers`. The result is shaped as `query`.
        """
        return self.fallback.attention(query, key, value, batch, layer_cache, spec)

    def sink_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Weight,
        batch: Batch,
        layer_cache: Any,
        spec: AttentionSpec,
    ) -> Tensor:
        """As `attention`, with one more score in each head's softmax, whose value is zero.

        The parameter `sinks` has those scores. They are neither scaled nor capped.
        """
        return self.fallback.sink_attention(query, key, value, sinks, batch, layer_cache, spec)

    def shared_attention(
        self, query: Tensor, batch: Batch, layer_cache: Any, spec: AttentionSpec
    ) -> Tensor:
        """As `attention`, over what the layer `spec.kv_source` has cached, this step included."""
        return self.fallback.shared_attention(query, batch, layer_cache, spec)

    def latent_attention(
        self,
        query: Tensor,
        rope_query: Tensor,
        latent: Tensor,
        rope_key: Tensor,
        batch: Batch,
        layer_cache: Any,
        spec: LatentAttentionSpec,
    ) -> Tensor:
        """Cache `latent` and `rope_key`, then return each head's causal mixture of the latents.

        A head's score is `(query · latent + rope_query · rope_key) * spec.scale`.
        """
        return self.fallback.latent_attention(
            query, rope_query, latent, rope_key, batch, layer_cache, spec
        )

    def encoder_attention(
        self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, spec: EncoderAttentionSpec
    ) -> Tensor:
        """Attend over all of each token's own sequence, later tokens included."""
        return self.fallback.encoder_attention(query, key, value, batch, spec)

    def biased_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Weight,
        batch: Batch,
        spec: EncoderAttentionSpec,
    ) -> Tensor:
        """As `encoder_attention`, with `bias[head, reach + key's - query's position]` in a score.

        The parameter `bias` is `[heads, 2 * reach + 1]`, and reaches across any sequence.
        """
        return self.fallback.biased_attention(query, key, value, bias, batch, spec)

    def patch_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        is_real: Tensor | None,
        spec: EncoderAttentionSpec,
    ) -> Tensor:
        """Attend over all the rows, which are one image's patches. No runner records this.

        `is_real`, of `[rows]`, is false for padding, which is not seen. None means there is none.
        """
        return self.fallback.patch_attention(query, key, value, is_real, spec)

    def causal_conv(
        self,
        x: Tensor,
        taps: Weight,
        activation: Activation,
        batch: Batch,
        layer_cache: Any,
        spec: RecurrentSpec | ShortConvSpec,
    ) -> Tensor:
        """Return the activation of each feature's weighted sum over its latest tokens.

        The parameter `taps`, `[conv_width + 1, conv_size]`, has a row for each token, oldest
        first, and then the bias. Inputs before a sequence's start are zero.
        """
        return self.fallback.causal_conv(x, taps, activation, batch, layer_cache, spec)

    def gated_delta(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        interval: Tensor,
        strength: Tensor,
        rates: Weight,
        batch: Batch,
        layer_cache: Any,
        spec: GatedDeltaSpec,
    ) -> Tensor:
        """Return, token by token, `query @ S / sqrt(key_size)` after this change to a head's `S`:

            S *= exp(-exp(rates[0]) * softplus(interval + rates[1]))
            S += outer(key, sigmoid(strength) * (value - key @ S))

        `interval` and `strength` have a feature for each head, and so has each row of the parameter
        `rates`. Each query and key is first divided by `sqrt(sum(x²) + 1e-6)`.
        """
        return self.fallback.gated_delta(
            query, key, value, interval, strength, rates, batch, layer_cache, spec
        )

    def delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        interval: Tensor,
        strength: Tensor,
        rates: Weight,
        batch: Batch,
        layer_cache: Any,
        spec: GatedDeltaSpec,
    ) -> Tensor:
        """The rest of `gated_delta`, for a device that has normalised the query and key itself."""
        return self.fallback.delta_rule(
            query, key, value, interval, strength, rates, batch, layer_cache, spec
        )

    def selective_scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        interval: Tensor,
        rates: Weight,
        batch: Batch,
        layer_cache: Any,
        spec: Mamba2Spec,
    ) -> Tensor:
        """Return, token by token, `query @ S + rates[2] * value` after this change to a head's `S`:

            dt = softplus(interval + rates[1])
            S = S * exp(-exp(rates[0]) * dt) + outer(key, dt * value)

        `interval` has a feature for each head, and so has each row of the parameter `rates`.
        """
        return self.fallback.selective_scan(
            query, key, value, interval, rates, batch, layer_cache, spec
        )

    def activation(self, x: Tensor, kind: Activation) -> Tensor:
        """Return the named function of every element."""
        return self.fallback.activation(x, kind)

    def gated_activation(self, x: Tensor, kind: Activation) -> Tensor:
        """Return `activation(first half of the features) * second half`."""
        return self.fallback.gated_activation(x, kind)

    def gate(self, x: Tensor, gate: Tensor, kind: Activation) -> Tensor:
        """Return `activation(gate) * x`, which have the same shape."""
        return self.fallback.gate(x, gate, kind)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """Return `x * factor`."""
        return self.fallback.scale(x, factor)

    def scale_features(self, x: Tensor, factors: Weight) -> Tensor:
        """Return `x * factors`, which is a parameter with an entry for each feature."""
        return self.fallback.scale_features(x, factors)

    def add_bias(self, x: Tensor, bias: Weight) -> Tensor:
        """Return `x` with the parameter `bias` added to each run of `len(bias)` features."""
        return self.fallback.add_bias(x, bias)

    def soft_cap(self, x: Tensor, bound: float) -> Tensor:
        """Return `bound * tanh(x / bound)`."""
        return self.fallback.soft_cap(x, bound)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Return `x + y`, which have the same shape."""
        return self.fallback.add(x, y)

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """Cut the features into consecutive parts, which may be views."""
        return self.fallback.split(x, sizes)

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return the tokens at `rows`, which is `batch.rows`."""
        return self.fallback.select_rows(x, rows)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of every tensor rank's `x`, the same on each. One rank gets `x` itself."""
        return self.fallback.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every tensor rank's features side by side, in the order of the ranks."""
        return self.fallback.all_gather(x)

    def apply(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`: torch code for something that has no op of its own.

        `function` must treat each token by itself, keep no state, and return `[tokens, features]`
        in the dtype of its inputs. `name` is what `bedplate plan` calls it.
        """
        return self.fallback.apply(name, function, *inputs)
