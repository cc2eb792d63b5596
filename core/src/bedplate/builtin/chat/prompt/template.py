"""A checkpoint's chat templates, rendered as transformers renders them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bedplate.modeling import read_json
from bedplate.plugin import ModelError, RequestError, SettingsError


class ChatTemplate:
    """A model's Jinja templates. They compile on first use, so a broken one spoils only chat."""

    def __init__(self, folder: Path, replacement: Path | None = None) -> None:
        """`replacement` is a file to use in place of the checkpoint's. It is checked at once."""
        sources = {"default": _read_given(replacement)} if replacement else _read_sources(folder)
        self._sources = {name: text for name, text in sources.items() if text.strip()}
        self._compiled: dict[str, jinja2.Template] = {}

    @property
    def exists(self) -> bool:
        return "default" in self._sources

    @property
    def source(self) -> str:
        """The text of all the templates."""
        return "\n".join(self._sources.values())

    def render(self, variables: Mapping[str, Any]) -> str:
        has_tools = bool(variables["tools"])
        template = self._get("tool_use" if has_tools and "tool_use" in self._sources else "default")
        try:
            return template.render(variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RequestError(
                f"The model's chat template refused the conversation: {error}", "messages"
            ) from error

    @cached_property
    def words(self) -> frozenset[str]:
        """Every literal string in the templates, and every attribute that they read."""
        found = [node.value for node in self._nodes if isinstance(node, jinja2.nodes.Const)]
        found += [node.data for node in self._nodes if isinstance(node, jinja2.nodes.TemplateData)]
        found += [node.attr for node in self._nodes if isinstance(node, jinja2.nodes.Getattr)]
        return frozenset(word for word in found if isinstance(word, str))

    @cached_property
    def variables(self) -> frozenset[str]:
        """The name of every variable in the templates."""
        return frozenset(node.name for node in self._nodes if isinstance(node, jinja2.nodes.Name))

    @cached_property
    def _nodes(self) -> list[jinja2.nodes.Node]:
        nodes: list[jinja2.nodes.Node] = []
        for source in self._sources.values():
            with suppress(jinja2.TemplateSyntaxError):  # `render` reports it.
                nodes += _make_environment().parse(source).find_all(jinja2.nodes.Node)
        return nodes

    def _get(self, name: str) -> jinja2.Template:
        if name not in self._sources:
            raise RequestError(
                "This model has no default chat template. Give it a plain prompt, use an "
                "instruction-tuned model, or give a template with --chat-template.",
                "messages",
            )
        if name not in self._compiled:
            try:
                self._compiled[name] = _compile(self._sources[name])
            except jinja2.TemplateSyntaxError as error:
                raise ModelError(
                    f"The model's chat template is broken{_place(error)}: {error.message} "
                    "Put a correct chat_template.jinja in its folder."
                ) from error
        return self._compiled[name]


def _compile(source: str) -> jinja2.Template:
    try:
        return _make_environment().from_string(source)
    except SyntaxError as error:  # Jinja leaves a stray `break` for Python's compiler to find.
        raise jinja2.TemplateSyntaxError(f"{error.msg}.", 0) from error


def _place(error: jinja2.TemplateSyntaxError) -> str:
    return f" at line {error.lineno}" if error.lineno else ""


def _read_given(path: Path) -> str:
    if path.suffix == ".json":
        raise SettingsError(f"{path} is a JSON file. Give a file with only the Jinja template.")
    try:
        source = Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")  # noqa: PTH111
        _compile(source)
    except OSError as error:
        problem = f"cannot be read: {error.strerror}. Give the path of a Jinja file"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text. Save it as UTF-8"
    except jinja2.TemplateSyntaxError as error:
        problem = f"is broken{_place(error)}: {str(error.message).rstrip('.')}. Correct it"
    else:
        if not source.strip():
            problem = "is empty. Put a Jinja template in it"
        elif "messages" not in source:
            problem = "never reads `messages`. Give a Jinja template that writes them out"
        else:
            return source
    raise SettingsError(f"The chat template {path} {problem}.")


def _read_sources(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    if paths:
        return {name: _read_text(path) for name, path in paths.items()}
    # The first is a processor's. A tokenizer beside it may have kept its language model's.
    for path in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        match read_json(path).get("chat_template") if path.exists() else None:
            case None:
                continue
            case str(source):
                return {"default": source}
            case dict(sources) if all(isinstance(source, str) for source in sources.values()):
                return sources
            case list(entries) if all(map(_is_named_template, entries)):
                return {entry["name"]: entry["template"] for entry in entries}
        raise ModelError(
            f"chat_template in {path} is malformed. Make it a string, or a list of objects that "
            "each have a name and a template."
        )
    return {}


def _is_named_template(entry: Any) -> bool:
    keys = ("name", "template")
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in keys)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Download or save it again.") from error


def _make_environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it as an instance variable)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter. jinja2's own sorts keys and escapes HTML, unlike the training data."""
    value = list(value) if isinstance(value, Iterator) else value  # as the filter `map` gives
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
