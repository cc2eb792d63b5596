"""Serves one build of the stand-in as `xlite._C`."""

from __future__ import annotations

from bedplate_testing.simulation import ServedModule, serve_modules
from bedplate_xlite.simulator.attributes import (
    CONFIG_ATTRIBUTES,
    META_ATTRIBUTES,
    MODEL_ATTRIBUTES,
    AttnType,
    bound_class,
)
from bedplate_xlite.simulator.model import model_methods
from bedplate_xlite.simulator.runtime import Runtime


def install_package(version: str, lacks: str | None, compiled_for: str | None) -> None:
    names: dict[str, object] = {
        "AttnMHA": AttnType.AttnMHA,
        "AttnMeta": bound_class("AttnMeta", META_ATTRIBUTES, {}, lacks),
        "Model": bound_class(
            "Model", MODEL_ATTRIBUTES, model_methods(version, compiled_for), lacks
        ),
        "ModelConfig": bound_class("ModelConfig", CONFIG_ATTRIBUTES, {}, lacks),
        "Runtime": Runtime,
    }
    if compiled_for:
        names["__file__"] = "xlite/_C.so"
    offered = {name: value for name, value in names.items() if name != lacks}
    package = ServedModule({"__version__": f"0.2.0{version}"})
    serve_modules({"xlite": package, "xlite._C": ServedModule(offered)})
