"""One call of an op, and what the op's schema says about it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class Traits(NamedTuple):
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that the op changes."""
    returns_written: bool
    is_random: bool
    needs_values: bool
    """Its result, or its result's shape, goes to the host."""
    tensor_positions: tuple[int, ...]
    """Where torch may hand us a number that the op would not take back in place of a tensor."""


@cache
def traits_of(op: Any) -> Traits:
    schema = op._schema
    arguments = list(enumerate(schema.arguments))
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if is_random and all(argument.name != "generator" for _, argument in arguments):
        raise NotImplementedError(f"{op} cannot draw from the simulated device's generator.")
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    # Indexing has the tag for the sake of masks, which `Call.needs_values` looks for.
    shaped_by_values = torch.Tag.dynamic_output_shape in op.tags and schema.name != "aten::index"
    return Traits(
        written=tuple((at, argument.name) for at, argument in arguments if argument.is_write),
        returns_written=any(result.alias_info for result in schema.returns),
        is_random=is_random,
        needs_values=shaped_by_values or torch.Tag.data_dependent_output in op.tags,
        tensor_positions=tuple(
            at for at, argument in arguments if str(argument.type) == "Tensor" and not takes_numbers
        ),
    )


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return list(tensors_in([*self.args, *self.kwargs.values()]))

    def written(self) -> list[Tensor]:
        values = [
            self.args[at] if at < len(self.args) else self.kwargs.get(name)
            for at, name in traits_of(self.op).written
        ]
        return list(tensors_in(values))

    def needs_values(self) -> bool:
        if self.op is torch.ops.aten.index.Tensor:
            return any(index.dtype == torch.bool for index in tensors_in(self.args[1]))
        return traits_of(self.op).needs_values

    def is_widening(self) -> bool:
        """Whether it is a product of 16-bit matrices whose `out` is float32."""
        if self.op is not torch.ops.aten.bmm.out:
            return False
        return bool(self.args[0].itemsize == 2 and self.kwargs["out"].dtype == torch.float32)

    def replacing(self, kind: type, replace: Callable[[Any], Any]) -> Call:
        """Return the call with each argument of this kind replaced, in lists too."""
        kwargs = {name: replaced(value, kind, replace) for name, value in self.kwargs.items()}
        return Call(self.op, replaced(self.args, kind, replace), kwargs)

    def signature(self) -> Hashable:
        """Return all that the layout of the results depends on."""
        return self.op, _signature(self.args), _signature(tuple(self.kwargs.items()))

    def run_on(self, device_type: str, generator: torch.Generator | None = None) -> Any:
        """Run it on the host or the meta device, where its tensors already are."""
        op, args, kwargs = self
        traits = traits_of(op)
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device(device_type)}
        if traits.is_random:
            kwargs = kwargs | {"generator": generator}
        if any(at < len(args) and not torch.is_tensor(args[at]) for at in traits.tensor_positions):
            op = op.overloadpacket
        if self.is_widening():
            return op(*(factor.float() for factor in args), **kwargs)
        if op in _PRODUCTS and device_type == "cpu" and _is_slow_on_host(args):
            return op(*(factor.float() for factor in args), **kwargs).to(args[0].dtype)
        if op is torch.ops.aten.index_copy_.default and args[0].element_size() == 1:
            # The host has no such kernel for 8-bit floats, though it only moves bytes.
            target, axis, index, source = args
            if source.dtype == target.dtype:
                op(target.view(torch.uint8), axis, index, source.view(torch.uint8))
                return target
        return op(*args, **kwargs)


def _is_slow_on_host(factors: tuple[Tensor, ...]) -> bool:
    """Most processors multiply 16-bit matrices slowly. Either way, the sums are float32."""
    dtypes = {factor.dtype for factor in factors}
    return dtypes in ({torch.bfloat16}, {torch.float16}) and factors[-2].shape[-2] > 8


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from tensors_in(part)


def replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([replaced(part, kind, replace) for part in value])
    return value


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride()
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    # 1, 1.0 and True are equal, but promote a tensor differently.
    return type(value), value
