"""The public names, flags and routes, so that no change to them goes unnoticed.

A program or plugin that follows a release's user docs keeps working. So a line that those docs show
goes only where users gain, with the upgrade step in CHANGELOG.md. Any other may change freely, and
no code is kept only so that old programs run.

`python -m tests.test_interface` prints the file as it should now be.
"""

import importlib
import inspect
import typing
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import pydantic
import typer

import bedplate.plugin
from bedplate.cli.app import find_commands
from bedplate.plugin import Settings, hookspecs
from bedplate_server.config.options import ServerOptions
from bedplate_server.web.app import App

PINNED = Path(__file__).with_name("interface.txt")
MODULES = (
    "bedplate",
    "bedplate.plugin",
    "bedplate.modeling",
    "bedplate.cli",
    "bedplate_server.extension",
    "bedplate_testing.simulation",
)


def parameters(name, function):
    """A line for each, so that adding one changes no other."""
    yield f"{name}()"
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name not in ("self", "cls"):
            is_positional = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
            place = f"{index}: " if is_positional else ""
            default = (
                sorted(each.default)
                if each.default and isinstance(each.default, frozenset)
                else each.default
            )
            yield f"{name}({place}{each.replace(annotation=each.empty, default=default)})"


def members(name, kind):
    for base in kind.__mro__[1:]:
        if base.__name__ in bedplate.plugin.__all__ or issubclass(base, Exception):
            yield f"{name} is a {base.__name__}"
    if issubclass(kind, pydantic.BaseModel):
        for key, field in kind.model_fields.items():
            yield f"{name}.{key} = {field.get_default(call_default_factory=True)!r}"
    for base in (base for base in kind.__mro__ if base.__module__.startswith("bedplate")):
        for key in {*vars(base), *vars(base).get("__annotations__", ())}:
            is_ours = not key.startswith(("_", "model_")) or key == "__call__"
            is_ours |= key == "__init__" and not name.endswith(
                ("Stream", ".Server")
            )  # We make those.
            value = inspect.getattr_static(kind, key, None)
            if is_ours and (inspect.isfunction(value) or isinstance(value, classmethod)):
                if key in getattr(kind, "__abstractmethods__", ()):
                    yield f"{name}.{key} is abstract"
                yield from parameters(f"{name}.{key}", getattr(kind, key))
            elif is_ours and key not in getattr(kind, "__dataclass_fields__", ()):
                yield f"{name}.{key}"


def names():
    for module in map(importlib.import_module, MODULES):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield name
            if typing.get_origin(value) is typing.Literal:
                yield from (f"{name} has {choice}" for choice in typing.get_args(value))
            elif module.__name__ == "bedplate" and key in bedplate.plugin.__all__:
                continue
            elif inspect.isclass(value):
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from parameters(name, value)


def hooks():
    for name, function in vars(hookspecs).items():
        if name.startswith("bedplate_"):
            yield f"hook {name}"
            yield from (f"hook {name}({key})" for key in inspect.signature(function).parameters)


def plugins():
    for group in ("bedplate.devices", "bedplate.runners", "bedplate.plugins"):
        for entry in entry_points(group=group):
            if entry.module.startswith("bedplate") and "cuda" not in entry.module:
                yield f"{group} {entry.name}"
                if options := entry.load().manifest.options:
                    yield from (f"-o {entry.name}.{key}" for key in options.model_fields)


def flags():
    """Those of settings, which most commands have, are pinned once."""
    app = typer.Typer(add_completion=False)
    for name, command in find_commands().items():
        app.command(name)(command.load())
    for name, command in typer.main.get_command(app).commands.items():
        for index, each in enumerate(command.params):
            if each.param_type_name == "argument":
                yield f"bedplate {name} {index}: {each.name}"
                continue
            setting = each.opts[0].removeprefix("--").replace("-", "_")
            owner = "setting" if setting in Settings.model_fields else f"bedplate {name}"
            yield from (f"{owner} {flag}" for flag in (*each.opts, *each.secondary_opts))
            if setting == "device":
                yield f"bedplate {name} takes settings"


def routes():
    server = App(mock.MagicMock(), mock.MagicMock(), ServerOptions(enable_admin=True))
    server.open()
    app = server.routes
    for path, methods in app.openapi()["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            yield from (f"{route} ?{each['name']}" for each in operation.get("parameters", ()))
            for content in operation.get("requestBody", {}).get("content", {}).values():
                schema = content["schema"]
                if "$ref" in schema:
                    schema = app.openapi()["components"]["schemas"][schema["$ref"].split("/")[-1]]
                yield from (f"{route} {key}" for key in schema["properties"])


def interface():
    return sorted({*names(), *hooks(), *plugins(), *flags(), *routes()})


def test_the_interface_is_as_pinned():
    pinned, found = set(PINNED.read_text(encoding="utf-8").splitlines()), set(interface())
    assert sorted(pinned - found) == [], (
        "These are gone or changed. If the docs showed one, restore it or give the upgrade step."
    )
    assert sorted(found - pinned) == [], "These are new. Add them to interface.txt."


if __name__ == "__main__":
    print(*interface(), sep="\n")
