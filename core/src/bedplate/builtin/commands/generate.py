"""`bedplate run` and `bedplate chat`: streaming a model's answers to the terminal."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from bedplate import Delta, Engine, Output, Plan, RequestError, SamplingParams, prepare_profile_dir
from bedplate.builtin.commands.report import device_label
from bedplate.cli import (
    AsJson,
    EngineFlags,
    ModelName,
    note,
    printable,
    raise_on_first_interrupt,
    read_lines,
    write,
    write_json,
)

SystemMessage = Annotated[
    str | None, typer.Option("--system", metavar="TEXT", help="The system message.")
]

_HELP = "/clear forgets the conversation. Ctrl-C stops an answer. /exit or Ctrl-D leaves."
_MOST_IMAGE_BYTES = (256 << 20) + 1
_COMMAND = re.compile(r"/(\w+|\?)")


def run(
    model: ModelName,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="Leave it out, or give -, to read it from stdin."),
    ] = None,
    *,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, without the chat template.")
    ] = False,
    system: SystemMessage = None,
    image_paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--image", metavar="FILE", help="Show the model this image. Repeat it for several."
        ),
    ] = None,
    as_json: AsJson = False,
    profile: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Write a trace of the run, or of --profile-steps, here."),
    ] = None,
    params: SamplingParams,
    flags: EngineFlags,
) -> None:
    """Stream the answer to one prompt to stdout, and its timings to stderr."""
    if raw and (system is not None or image_paths):
        flag = "--image" if image_paths else "--system"
        raise RequestError(f"{flag} needs the chat template, which --raw leaves out. Drop one.")
    images = [{"type": "image", "image": _read_image(path)} for path in image_paths or ()]
    params, text = _with_adapter(params, flags), _read_prompt(prompt)
    started = time.perf_counter()
    if profile is not None:
        folder = prepare_profile_dir(profile)  # before the long load
        flags = replace(flags, settings={**flags.settings, "profile_dir": folder})
    with flags.start(model) as engine, ExitStack() as afterwards:
        load_seconds = time.perf_counter() - started
        settings = engine.plan.config.settings
        if steps := settings.profile_steps:
            where = settings.profile_dir or "the current folder"
            note(f"A trace goes to {where}, if the run gets as far as step {steps[0]}.")
        elif profile is not None:
            engine.start_profile()
            afterwards.callback(_write_trace, engine)
        request: str | list[int] = text
        if system is not None or images or (not raw and engine.has_chat_template):
            content = [*images, {"type": "text", "text": text}] if images else text
            turn = {"role": "user", "content": content}
            request = engine.chat_prompt([*_opening_messages(system), turn])
        if as_json:
            answer = _stream_answer(engine, request, params, on_delta=lambda delta: None)
            write_json({"model": model, **_describe(answer, engine.plan, load_seconds)})
            return
        try:
            answer = _stream_answer(engine, request, params, _Printer())
        except KeyboardInterrupt:
            note("")  # The shell's prompt should not follow half a line.
            raise
        _end_answer(answer, engine, params)
        note(_summarise(answer, engine.plan, load_seconds))


def _with_adapter(params: SamplingParams, flags: EngineFlags) -> SamplingParams:
    if len(flags.adapters) > 1:
        raise RequestError("An answer can have only one adapter. Give --adapter once.")
    return params.model_copy(update={"adapter": next(iter(flags.adapters), None)})


def _write_trace(engine: Engine) -> None:
    if not engine.closed:
        note(f"Wrote the trace {engine.stop_profile()}")


def _read_image(path: Path) -> bytes:
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111
            return file.read(_MOST_IMAGE_BYTES)  # The engine refuses one as large as that.
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Name an image file.") from error


def _read_prompt(prompt: str | None) -> str:
    if prompt is None and sys.stdin.isatty():
        raise RequestError(
            "Give a PROMPT, or pipe one in. For a conversation, use `bedplate chat`."
        )
    if prompt is None or prompt == "-":
        # The newline that ends a file is not part of the prompt, and would change the answer.
        prompt = "".join(read_lines()).rstrip("\n")
    if not prompt:
        raise RequestError("The prompt is empty. Give some text, as PROMPT or on stdin.")
    return prompt


def _summarise(answer: _Answer, plan: Plan, load_seconds: float) -> str:
    output = answer.output
    tokens = f"{len(output.prompt_token_ids)} tokens in, {len(output.token_ids)} out"
    if plan.config.settings.simulate:
        return f"{device_label(plan)}: {tokens}"
    timings = [f"load {load_seconds:.1f} s"]
    if answer.first_token_seconds is not None:
        timings.append(f"first token {answer.first_token_seconds * 1000:.0f} ms")
    if answer.tokens_per_second is not None:
        timings.append(f"{answer.tokens_per_second:.1f} tokens/s")
    return f"{plan.device}: {tokens}; {', '.join(timings)}"


def _describe(answer: _Answer, plan: Plan, load_seconds: float) -> dict[str, Any]:
    output, simulated = answer.output, plan.config.settings.simulate
    timings = {
        "load_seconds": load_seconds,
        "first_token_seconds": answer.first_token_seconds,
        "tokens_per_second": answer.tokens_per_second,
    }
    return {
        "device": plan.device,
        "simulated": simulated,
        "text": output.text,
        "content": output.content,
        "reasoning": output.reasoning,
        "finish_reason": output.finish_reason,
        "stop_reason": output.completions[0].stop_reason,
        "token_ids": output.token_ids,
        "prompt_token_ids": output.prompt_token_ids,
        "timings": None if simulated else timings,
    }


def chat(
    model: ModelName, *, system: SystemMessage = None, params: SamplingParams, flags: EngineFlags
) -> None:
    """Talk with a model, which sees all that was said before.

    /clear forgets the conversation. Ctrl-C stops an answer. /exit or Ctrl-D leaves.
    """
    params, is_interactive = _with_adapter(params, flags), sys.stdin.isatty()
    with flags.start(model) as engine:
        conversation = _Conversation(engine, params, system)
        if is_interactive:
            note(f"{model} on {device_label(engine.plan)}\n{_HELP}")
        for line in _typed_lines() if is_interactive else read_lines():
            message = line.strip()
            if message == "/exit":
                break
            if message == "/clear":
                conversation.clear()
                note("The conversation is forgotten.")
            elif _COMMAND.fullmatch(message):
                note(_HELP)
            elif message:
                try:
                    conversation.say(message)
                except KeyboardInterrupt:
                    note("")
                    if not is_interactive:
                        raise
                    raise_on_first_interrupt()
    # A person has seen each refusal, but a script sees only the status.
    if conversation.has_refused and not is_interactive:
        raise typer.Exit(1)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Some Pythons are built without it.
        import readline  # noqa: F401 (importing it gives `input` editing and a history)
    while True:
        try:
            yield input("> ")
        except UnicodeDecodeError as error:
            note(f"Error: That line is not {error.encoding}. Check the terminal's locale.")
        except EOFError:
            note("")
            return
        except KeyboardInterrupt:
            note("")
            raise


class _Conversation:
    """A chat's history, and the engine that answers it."""

    def __init__(self, engine: Engine, params: SamplingParams, system: str | None) -> None:
        self._engine = engine
        self._params = params
        self._opening = _opening_messages(system)
        self._turns: list[dict[str, str]] = []
        self.has_refused = False
        # A model that cannot chat should say so before anyone has typed a message.
        engine.chat_prompt([*self._opening, {"role": "user", "content": "Hi"}])

    def clear(self) -> None:
        self._turns.clear()

    def say(self, message: str) -> None:
        """Print the answer. The history gets as much of it as was shown."""
        question = {"role": "user", "content": message}
        shown = _Printer()
        try:
            prompt = self._engine.chat_prompt([*self._opening, *self._turns, question])
            answer = _stream_answer(self._engine, prompt, self._params, shown)
        except RequestError as error:
            self.has_refused = True
            advice = " Type /clear to start a new conversation." if self._turns else ""
            note(f"Error: {error}{advice}")
            return
        finally:
            if shown.has_started:
                self._turns += [question, shown.message]
        _end_answer(answer, self._engine, self._params)


@dataclass(frozen=True, kw_only=True)
class _Answer:
    """A finished answer and its timings."""

    output: Output
    first_token_seconds: float | None
    """Counted from the request. None if no token was generated."""
    tokens_per_second: float | None
    """The rate after the first token. None if there was no second token."""


class _Printer:
    """Prints a reply as it comes: its content to stdout, and its reasoning dimmed to stderr."""

    def __init__(self) -> None:
        self.has_started = False
        self.message = {"role": "assistant", "content": ""}
        """The assistant's turn, as far as it was printed."""
        self._is_reasoning = False

    def __call__(self, delta: Delta) -> None:
        self.has_started = True
        if delta.reasoning:
            earlier = self.message.get("reasoning_content", "")
            self.message["reasoning_content"] = earlier + delta.reasoning
            self._is_reasoning = True
            _write_dimmed(delta.reasoning)
        if delta.content:
            if self._is_reasoning:
                self._is_reasoning = False
                note("\n")
            self.message["content"] += delta.content
            write(delta.content)


def _opening_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _stream_answer(
    engine: Engine,
    prompt: str | list[int],
    params: SamplingParams,
    on_delta: Callable[[Delta], None],
) -> _Answer:
    started = time.perf_counter()
    first, last, later_tokens = None, started, 0
    with engine.stream(prompt, params) as stream:
        for delta in stream:
            last = time.perf_counter()
            if first is not None:
                later_tokens += len(delta.token_ids)
            elif delta.token_ids:
                first = last
            on_delta(delta)
    assert stream.output
    return _Answer(
        output=stream.output,
        first_token_seconds=None if first is None else first - started,
        tokens_per_second=later_tokens / (last - first) if first and later_tokens else None,
    )


def _end_answer(answer: _Answer, engine: Engine, params: SamplingParams) -> None:
    """End the answer's line, and say so if a limit cut the answer short."""
    write("\n")
    if answer.output.finish_reason != "length":
        return
    if params.max_tokens is not None:
        note(f"The answer was cut at --max-tokens {params.max_tokens}.")
    else:
        note(f"The answer was cut where the context of {engine.plan.max_model_len} tokens ends.")


def _write_dimmed(text: str) -> None:
    """Write to stderr, faintly if that is a terminal."""
    shown = printable(text)
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        shown = typer.style(shown, dim=True)
    print(shown, end="", file=sys.stderr, flush=True)
