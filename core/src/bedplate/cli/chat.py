"""`bedplate chat`: a conversation, a line at a time."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import suppress

import typer

from bedplate import Engine, RequestError, SamplingParams
from bedplate.cli.answer import Printer, explain_cut, opening_messages, stream_answer
from bedplate.cli.arguments import ModelName, SystemMessage
from bedplate.cli.engine_flags import EngineFlags
from bedplate.cli.interrupts import raise_on_first_interrupt
from bedplate.cli.terminal import note, read_lines, write

_HELP = "/clear forgets the conversation. Ctrl-C stops an answer. /exit or Ctrl-D leaves."
_COMMAND = re.compile(r"/(\w+|\?)")


def chat(
    model: ModelName, *, system: SystemMessage = None, params: SamplingParams, flags: EngineFlags
) -> None:
    """Talk with a model, which sees all that was said before.

    /clear forgets the conversation. Ctrl-C stops an answer. /exit or Ctrl-D leaves.
    """
    is_interactive = sys.stdin.isatty()
    with flags.start(model) as engine:
        conversation = _Conversation(engine, params, system)
        if is_interactive:
            simulated = " (simulated)" if engine.plan.config.settings.simulate else ""
            note(f"{model} on {engine.plan.device}{simulated}\n{_HELP}")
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
    def __init__(self, engine: Engine, params: SamplingParams, system: str | None) -> None:
        self._engine = engine
        self._params = params
        self._opening = opening_messages(system)
        self._turns: list[dict[str, str]] = []
        self.has_refused = False
        # A model that cannot chat should say so before anyone has typed a message.
        engine.chat_prompt([*self._opening, {"role": "user", "content": "Hi"}])

    def clear(self) -> None:
        self._turns.clear()

    def say(self, message: str) -> None:
        """Print the answer. The history gets as much of it as was shown."""
        question = {"role": "user", "content": message}
        shown = Printer()
        try:
            prompt = self._engine.chat_prompt([*self._opening, *self._turns, question])
            answer = stream_answer(self._engine, prompt, self._params, shown)
        except RequestError as error:
            self.has_refused = True
            advice = " Type /clear to start a new conversation." if self._turns else ""
            note(f"Error: {error}{advice}")
            return
        finally:
            if shown.has_started:
                self._turns += [question, shown.message]
        write("\n")
        if answer.output.finish_reason == "length":
            note(explain_cut(self._engine, self._params))
