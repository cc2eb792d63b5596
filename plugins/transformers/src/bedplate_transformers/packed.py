"""Tensors that stand in a module for weights which the device has packed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from bedplate.plugin import Ops, Weight

_METADATA = {
    *("shape", "size", "ndim", "dim", "numel", "dtype", "device", "layout", "requires_grad"),
    *("is_floating_point", "is_meta", "is_cuda", "is_nested", "__len__", "__hash__"),
}
_CASTS = {"to", "float", "type", "type_as"}
_PRODUCTS = {"matmul", "__matmul__"}


@dataclass(frozen=True)
class Backend:
    """The ops that a module's weights belong to. The module itself computes in float32."""

    ops: Ops
    dtype: torch.dtype
    """That of the ops' activations."""
    device: torch.device

    def rows(self, x: Tensor) -> Tensor:
        """Return activations as the ops take them."""
        return x.reshape(-1, x.shape[-1]).to(self.dtype)


class PackedTensor(Tensor):
    """A matrix, or a stack of them, whose products and look-ups go to the device's ops.

    Any other use unpacks the values, which is right but slow. The survey finds the weights that
    have such uses, and they are loaded as plain tensors instead.
    """

    backend: Backend
    weights: Sequence[Weight]
    """One, unless this is a stack whose members are weights of their own."""
    is_transposed: bool
    """Whether each matrix is the transpose of its weight."""

    @classmethod
    def make(
        cls, backend: Backend, weights: Sequence[Weight], shape: Sequence[int], is_transposed: bool
    ) -> PackedTensor:
        # Code that got past `__torch_function__` would compute NaN, and fail the check at load.
        nothing = torch.full((), torch.nan, device=backend.device).expand(*shape)
        packed = nothing.as_subclass(cls)
        packed.backend, packed.weights, packed.is_transposed = backend, weights, is_transposed
        return packed

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = _without_unpacking(func, args, kwargs or {})
            if result is not NotImplemented:
                return result
            args, kwargs = tree_map_only(cls, cls._unpack, (args, kwargs or {}))
            return func(*args, **kwargs or {})

    def _unpack(self) -> Tensor:
        parts = [self.backend.ops.unpack(weight).float() for weight in self.weights]
        values = torch.stack(parts) if parts[0].ndim < self.ndim else parts[0]
        return (values.mT if self.is_transposed else values).to(self.backend.device)

    def _has_role(self, *roles: str) -> bool:
        return self.ndim == 2 and self.weights[0].spec.role in roles

    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x` times the transpose of the weight, plus the bias."""
        ops, weight = self.backend.ops, self.weights[0]
        shape = *x.shape[:-1], weight.spec.shape[0]
        if not x.numel():
            return x.new_zeros(shape)
        multiply = ops.logits if weight.spec.role == "head" else ops.linear
        product = multiply(self.backend.rows(x), weight).float().reshape(shape)
        return product if bias is None else product + bias

    def _look_up(self, ids: Tensor) -> Tensor:
        rows = self.backend.ops.embed(ids.flatten().long().contiguous(), self.weights[0])
        return rows.float().reshape(*ids.shape, -1)


def function_name(func: Any) -> str:
    """Return the name of a torch function, or of the attribute that it reads."""
    name: str = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    return name


def _without_unpacking(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Return the result of a call that needs no unpacked values, or else `NotImplemented`."""
    name = function_name(func)
    match args:
        case [x, PackedTensor() as packed, *rest] if not isinstance(x, PackedTensor):
            if packed._has_role("linear", "head"):
                if func is functional.linear and not packed.is_transposed:
                    return packed._multiply(x, *rest, **kwargs)
                if name in _PRODUCTS and packed.is_transposed and not kwargs:
                    return packed._multiply(x)
            is_table = packed._has_role("embedding", "head") and not packed.is_transposed
            if func is functional.embedding and is_table and kwargs.get("max_norm") is None:
                return packed._look_up(x)
        case [PackedTensor() as packed, *rest]:
            backend, weights, shape = packed.backend, packed.weights, packed.shape
            if name in _METADATA:
                return func(*args, **kwargs)
            if name in _CASTS and func(*args, **kwargs) is packed:
                return packed
            if name in ("T", "t") and packed.ndim == 2:
                return packed.make(backend, weights, shape[::-1], not packed.is_transposed)
            if name == "__getitem__" and len(weights) > 1 and _is_one_index(rest[0]):
                return packed.make(backend, [weights[rest[0]]], shape[1:], packed.is_transposed)
    return NotImplemented


def _is_one_index(index: object) -> bool:
    if isinstance(index, Tensor):
        return index.ndim == 0 and index.dtype == torch.int64
    return type(index) is int
