"""`bedplate run`: one prompt, one answer."""

from __future__ import annotations

import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated, Any

import typer

from bedplate import Engine, Plan, RequestError, SamplingParams
from bedplate.cli.answer import Answer, Printer, explain_cut, opening_messages, stream_answer
from bedplate.cli.arguments import AsJson, ModelName, SystemMessage
from bedplate.cli.engine_flags import EngineFlags
from bedplate.cli.terminal import note, read_lines, write, write_json
from bedplate.engine.tracing import prepare_folder
from bedplate.engine.validation import as_path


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
    as_json: AsJson = False,
    profile: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Write a trace of the run, or of --profile-steps, here."),
    ] = None,
    params: SamplingParams,
    flags: EngineFlags,
) -> None:
    """Stream the answer to one prompt to stdout, and its timings to stderr."""
    if raw and system is not None:
        raise RequestError("--system needs the chat template, which --raw leaves out. Drop one.")
    text = _read_prompt(prompt)
    started = time.perf_counter()
    if profile is not None:
        folder = prepare_folder(as_path(profile, "--profile"))  # before the long load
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
        if system is not None or (engine.has_chat_template and not raw):
            turn = {"role": "user", "content": text}
            request = engine.chat_prompt([*opening_messages(system), turn])
        if as_json:
            answer = stream_answer(engine, request, params, on_delta=lambda delta: None)
            write_json({"model": model, **_describe(answer, engine.plan, load_seconds)})
            return
        answer = _print_answer(engine, request, params)
        if answer.output.finish_reason == "length":
            note(explain_cut(engine, params))
        note(_summarise(answer, engine.plan, load_seconds))


def _write_trace(engine: Engine) -> None:
    if not engine.closed:
        note(f"Wrote the trace {engine.stop_profile()}")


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


def _print_answer(engine: Engine, prompt: str | list[int], params: SamplingParams) -> Answer:
    try:
        answer = stream_answer(engine, prompt, params, Printer())
    except KeyboardInterrupt:
        note("")  # The shell's prompt should not follow half a line.
        raise
    write("\n")
    return answer


def _summarise(answer: Answer, plan: Plan, load_seconds: float) -> str:
    output = answer.output
    tokens = f"{len(output.prompt_token_ids)} tokens in, {len(output.token_ids)} out"
    if plan.config.settings.simulate:
        return f"{plan.device} (simulated): {tokens}"
    timings = [f"load {load_seconds:.1f} s"]
    if answer.first_token_seconds is not None:
        timings.append(f"first token {answer.first_token_seconds * 1000:.0f} ms")
    if answer.tokens_per_second is not None:
        timings.append(f"{answer.tokens_per_second:.1f} tokens/s")
    return f"{plan.device}: {tokens}; {', '.join(timings)}"


def _describe(answer: Answer, plan: Plan, load_seconds: float) -> dict[str, Any]:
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
