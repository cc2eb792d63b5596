"""transformers' module, with the device's weights in it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from bedplate.plugin import Weight
from bedplate_transformers import attention, experts
from bedplate_transformers.attention import AttentionCall, attending_with
from bedplate_transformers.blueprint import Role
from bedplate_transformers.building import (
    has_transposed_members,
    list_tensors,
    member_name,
    owner_of,
    put_tensor,
    tensor_at,
)
from bedplate_transformers.packed import Backend, PackedTensor

_PACKED_ROLES = ("embedding", "head", "linear", "stack")


class Network:
    """Runs a module's forward pass, on weights of which it holds no second copy."""

    def __init__(
        self,
        module: Any,
        roles: Mapping[str, Role],
        weights: Mapping[str, Weight],
        backend: Backend,
    ) -> None:
        self.module, self.backend = module, backend
        self.parameters = inspect.signature(module.forward).parameters.keys()
        """The names of the arguments that the forward pass declares."""
        self._weights: dict[int, Weight] = {}
        self._attention = "eager"
        configs = (getattr(each, "config", None) for each in module.modules())
        self._configs = {id(x): x for x in configs if isinstance(x, transformers.PreTrainedConfig)}

        tensors = list_tensors(module)
        for name, buffer in list(module.named_buffers(remove_duplicate=False)):
            put_tensor(module, name, buffer.to(backend.device))
        for name, names in tensors.items():
            tensor = self._make_tensor(name, roles.get(name, "tensor"), weights)
            for each in names:
                put_tensor(module, each, tensor)
            if name in weights:
                self._weights[id(tensor)] = weights[name]
            if roles.get(name) == "stack":
                owner_of(module, name).config._experts_implementation = experts.IMPLEMENTATION

    def weight_of(self, tensor: Tensor) -> Weight | None:
        """Return the weight that one of the module's own tensors stands for."""
        return self._weights.get(id(tensor))

    def run_sequence(
        self, token_ids: Sequence[int], num_rows: int, **keywords: Any
    ) -> tuple[Tensor, Any]:
        """Run transformers' own attention. Return the last rows of logits, and the whole output."""
        self._use_attention("eager")
        if "logits_to_keep" in self.parameters:
            keywords["logits_to_keep"] = num_rows
        ids = torch.tensor([token_ids], device=self.backend.device)
        output = self.module(input_ids=ids, **keywords)
        return output.logits[0, -num_rows:], output

    def run_plain(self, token_ids: Sequence[int]) -> Tensor:
        """Return every token's logits from the plain forward pass, which has no cache."""
        return self.run_sequence(token_ids, len(token_ids), use_cache=False)[0]

    def run_batch(
        self,
        token_ids: Tensor,
        positions: Tensor,
        rows: Tensor,
        attend: Callable[[AttentionCall], Tensor],
    ) -> Tensor:
        """Run any sequences as one, since only `attend` mixes tokens. Return `[1, rows, vocab]`."""
        self._use_attention(attention.IMPLEMENTATION)
        selects = "logits_to_keep" in self.parameters
        with attending_with(attend):
            logits: Tensor = self.module(
                input_ids=token_ids,
                position_ids=positions,
                # Without one, transformers looks for the sequences' bounds in the positions.
                attention_mask=torch.ones(token_ids.shape, dtype=torch.int64, device=rows.device),
                use_cache=False,
                **({"logits_to_keep": rows} if selects else {}),
            ).logits
        return logits if selects else logits[:, rows]

    def _use_attention(self, implementation: str) -> None:
        if implementation != self._attention:
            self._attention = implementation
            for config in self._configs.values():
                config._attn_implementation = implementation

    def _make_tensor(self, name: str, role: Role, weights: Mapping[str, Weight]) -> Tensor:
        backend, outline = self.backend, tensor_at(self.module, name)
        if role == "members":
            members = [weights[member_name(name, index)] for index in range(len(outline))]
            is_transposed = has_transposed_members(self.module, name)
            return PackedTensor.make(backend, members, outline.shape, is_transposed)
        if role in _PACKED_ROLES:
            return PackedTensor.make(backend, [weights[name]], outline.shape, is_transposed=False)
        # The other roles are small vectors, which only the device's ops can read as they are.
        values: Tensor = (
            weights[name].data if role == "tensor" else backend.ops.unpack(weights[name])
        )
        return values.to(backend.device, outline.dtype)
