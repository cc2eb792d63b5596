"""Finds the fastest right way to run an architecture, by trying each on stand-in weights.

That needs only the config, so the way is known before any weight is downloaded.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor

from bedplate.plugin import BedplateError, Cache, Step, UnsupportedError
from bedplate_transformers.attention import NotPlainError
from bedplate_transformers.blueprint import WAYS, Blueprint, FallbackSpec, Role, Way
from bedplate_transformers.building import build_outline, initialise, member_name, quietly
from bedplate_transformers.check import LENGTHS, Room, make_texts, run_both
from bedplate_transformers.lowering import NoOpError, lower
from bedplate_transformers.network import Network
from bedplate_transformers.packed import Backend
from bedplate_transformers.paged import run_paged
from bedplate_transformers.reading import choose_roles, find_architecture, read_max_positions
from bedplate_transformers.sequential import Sequences
from bedplate_transformers.sizes import check_outline
from bedplate_transformers.stand_ins import StandInOps
from bedplate_transformers.tracing import Trace

_TOLERANCE = 1e-4
"""Of the error in a token's logits, relative to their size."""
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


class _MismatchError(Exception):
    """A way gives other logits than the plain forward pass."""


def survey(config_json: str, fastest: Way, num_stored: int | None) -> FallbackSpec | None:
    """Return the model's spec in float32, or None if the config is not that of a causal model.

    `num_stored` is the number of values in the checkpoint's files, if they are there.
    """
    raw = json.loads(config_json)
    name = (raw.get("architectures") or [raw["model_type"]])[0]
    try:
        with quietly():
            if (architecture := find_architecture(config_json)) is None:
                return None
            return _Survey(config_json, architecture, num_stored).describe(fastest)
    except BedplateError:
        raise
    except Exception as error:
        raise UnsupportedError(
            f"Bedplate does not implement {name}, and transformers cannot run it as a causal "
            f"language model: {_in_brief(error)}. Check config.json, or choose another model."
        ) from error


class _Survey:
    def __init__(self, config_json: str, architecture: str, num_stored: int | None) -> None:
        self._config_json, self._architecture = config_json, architecture
        module = build_outline(config_json)
        self._config = module.config.get_text_config()
        self._max_positions = read_max_positions(self._config)
        check_outline(module, self._max_positions, num_stored)
        initialise(module)
        self._ops, self._roles = StandInOps(), choose_roles(module)
        self._weights = self._ops.make_weights(module, self._roles)
        backend = Backend(self._ops, torch.float32, torch.device("cpu"))
        self._network = Network(module, self._roles, self._weights, backend)

        self._room = Room(max_model_len=self._max_positions)
        self._texts = make_texts(self._network, self._config.vocab_size, self._room)
        self._plain: list[Tensor] = []
        self._num_unpacked = -1

    @torch.inference_mode()
    def describe(self, fastest: Way) -> FallbackSpec:
        vocab_size, hidden_size = self._measure()
        blueprint = self._choose_way(list(WAYS)[list(WAYS).index(fastest) :])
        widths = (x.spec.shape[-2] for x in self._weights.values() if x.spec.role == "linear")
        return FallbackSpec(
            architecture=self._architecture,
            dtype="float32",
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            intermediate_size=max(widths, default=hidden_size),
            max_positions=self._max_positions,
            layers=blueprint.layers,
            # The module has its own norms and activations. Only a standard model's are read.
            norm_eps=0,
            activation="silu",
            capture="whole" if blueprint.program else "none",
            keeps_sequences=not blueprint.layers,
            blueprint=replace(blueprint, roles={**self._packed_roles(), **blueprint.roles}),
        )

    def _measure(self) -> tuple[int, int]:
        """Return the sizes of the vocabulary and the embedding. Fit the context to any table."""
        text = list(range(4, 4 + 2 * min(LENGTHS), 2))[: self._max_positions]
        logits = self._network.run_plain(text)
        if logits.isnan().any():
            raise ValueError("its logits are NaN on stand-in weights, so it cannot be checked")
        vocab_size = logits.shape[-1]
        num_tokens, hidden_size = self._network.module.get_input_embeddings().weight.shape
        if vocab_size > num_tokens:
            raise ValueError(f"it predicts {vocab_size} tokens, but reads only {num_tokens}")
        for table, ids in self._ops.lookups:
            # Some models count their positions from 1 or 2, without enlarging the table.
            if len(ids) == len(text) and (ids.diff() == 1).all():
                self._max_positions = min(self._max_positions, table.spec.shape[0] - int(ids[0]))
        self._texts = make_texts(self._network, vocab_size, self._room)
        return vocab_size, hidden_size

    def _choose_way(self, ways: list[Way]) -> Blueprint:
        why = "" if ways[0] == "traced" else "the option transformers.way says so"
        if "paged" in ways:
            try:
                return self._with_paged_cache(may_trace="traced" in ways, why=why)
            except Exception as error:
                why = _in_brief(error, "with the paged cache")
        if "stateful" in ways:
            for blueprint in self._stateful_variants(why):
                try:
                    self._check(partial(self._start_sequences, blueprint))
                except Exception as error:
                    why = _in_brief(error, "with transformers' cache")
                else:
                    return blueprint
        blueprint = Blueprint(config_json=self._config_json, way="recomputed", why_not_faster=why)
        try:
            self._check(partial(self._start_sequences, blueprint))
        except _MismatchError:
            raise UnsupportedError(
                f"{self._architecture} is not causal, as this config.json sets it up: a token's "
                "logits depend on the tokens after it. Choose another model."
            ) from None
        return blueprint

    def _with_paged_cache(self, *, may_trace: bool, why: str) -> Blueprint:
        if others := set(getattr(self._config, "layer_types", None) or ()) - _PLAIN_LAYERS:
            raise NotPlainError(f"it has layers of {min(others)}")
        trace = Trace(self._network, self._texts[0], self._max_positions)
        layers = tuple(trace.layers)

        def start() -> Callable[[Step], Tensor]:
            cache = cast(Cache, SimpleNamespace(layers=[{} for _ in layers]))
            return partial(run_paged, self._network, layers, cache=cache)

        self._check(start)
        paged = Blueprint(
            config_json=self._config_json,
            way="paged",
            why_not_faster=why,
            roles=dict.fromkeys(trace.sinks, "parameter"),
            layers=layers,
        )
        if not may_trace:
            return paged
        if {"stack", "members"} & set(self._roles.values()):
            return replace(paged, why_not_faster="its own code chooses its experts")
        try:
            if self._ops.unpacked:
                raise NoOpError(min(self._ops.unpacked))
            program, roles = lower(trace)
        except NoOpError as part:
            return replace(paged, why_not_faster=f"no op matches its use of `{part}`")
        return replace(paged, way="traced", program=program, roles=roles)

    def _stateful_variants(self, why: str) -> Iterator[Blueprint]:
        positions = (True, False) if "position_ids" in self._network.parameters else (False,)
        for resumes_chunks, takes_positions in product((True, False), positions):
            yield Blueprint(
                config_json=self._config_json,
                way="stateful",
                why_not_faster=why,
                resumes_chunks=resumes_chunks,
                takes_positions=takes_positions,
            )

    def _start_sequences(self, blueprint: Blueprint) -> Callable[[Step], Tensor]:
        return Sequences(self._network, blueprint, self._plain[0].shape[1]).run

    def _check(self, start: Callable[[], Callable[[Step], Tensor]]) -> None:
        """Raise unless the steps of a fresh `start()` give the logits of the plain pass."""
        while True:
            # A weight's values change when the model first unpacks it.
            if self._num_unpacked != len(self._ops.unpacked):
                self._num_unpacked = len(self._ops.unpacked)
                self._plain = [self._network.run_plain(text) for text in self._texts]
            expected, actual = run_both(start(), self._texts, self._plain, self._room)
            if self._num_unpacked == len(self._ops.unpacked):
                break
        # A model may rule a token out, with a huge negative logit.
        is_compared = ~(expected < -1e30)
        errors = torch.where(is_compared, expected - actual, 0).norm(dim=1)
        if not (errors <= _TOLERANCE * torch.where(is_compared, expected, 0).norm(dim=1)).all():
            raise _MismatchError

    def _packed_roles(self) -> Mapping[str, Role]:
        """Return the roles of the weights whose values the model never reads for itself."""
        unpacked = self._ops.unpacked
        return {
            name: role
            for name, role in self._roles.items()
            if (member_name(name, 0) if role == "members" else name) not in unpacked
        }


def _in_brief(error: Exception, setting: str = "") -> str:
    """Return why an attempt failed, as a clause."""
    if isinstance(error, NotPlainError):
        return str(error)
    if isinstance(error, _MismatchError):
        return f"{setting}, its logits differ from its plain forward pass"
    message = " ".join(str(error).split())[:200].rstrip(".")
    if "MaskRule" in message:
        return "it computes with its mask"
    return f"{f'{setting}, it fails with ' if setting else ''}{type(error).__name__}: {message}"
