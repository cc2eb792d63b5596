import pytest

from bedplate import Engine
from bedplate.builtin.commands import generate


@pytest.fixture
def chat(bedplate, tiny):
    def chat(*arguments, model=tiny, say="Yes", **streams):
        flags = "--device", "puppet", "-o", f"puppet.say={say}"
        return bedplate("chat", model, *flags, *arguments, **streams)

    return chat


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that the model got, with `|` for each special token."""
    seen, stream = [], Engine.stream

    def spy(engine, prompt, params):
        text = engine.detokenize(prompt).replace("<|im_start|>", "").replace("<|im_end|>\n", "|")
        seen.append(text.replace("\n", ": ").removesuffix("|assistant: "))
        return stream(engine, prompt, params)

    monkeypatch.setattr(Engine, "stream", spy)
    return seen


@pytest.fixture
def interrupt_at_b(monkeypatch):
    write = generate.write

    def interrupted(text):
        write(text)
        if text == "b":
            raise KeyboardInterrupt

    monkeypatch.setattr(generate, "write", interrupted)


def test_the_model_sees_the_history_until_it_is_cleared(chat, prompts):
    result = chat("--system", "Be kind", stdin=b"\xef\xbb\xbfOne\r\n\r\nTwo\r\n/clear\r\nThree")
    assert (result.status, result.stdout) == (0, "Yes\n" * 3)
    assert prompts == [
        "system: Be kind|user: One",
        "system: Be kind|user: One|assistant: Yes|user: Two",
        "system: Be kind|user: Three",
    ]


def test_commands_do_not_reach_the_model_but_paths_do(chat, prompts):
    result = chat(stdin=b"/claer\n/etc/hosts\n/exit\nUnheard\n")
    assert prompts == ["user: /etc/hosts"]
    assert "/clear forgets" in result.stderr


@pytest.mark.parametrize(("terminal", "status"), [(["stdin"], 0), ([], 1)])
def test_a_full_context_is_explained_and_clear_mends_it(chat, terminal, status):
    result = chat("--max-model-len", 32, stdin=b"One\nTwo\n/clear\nThree\n", terminal=terminal)
    (error,) = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    assert "the context holds 32" in error
    assert "/clear" in error
    assert (result.status, result.stdout.count("Yes\n")) == (status, 2)


def test_a_refused_message_stays_out_of_the_history(chat, prompts):
    chat(stdin=b"x" * 300 + b"\nOne\n")
    assert prompts == ["user: One"]


def test_a_cut_answer_says_so(chat):
    assert "cut at --max-tokens 1" in chat("--max-tokens", 1, stdin=b"One\n").stderr


@pytest.mark.usefixtures("interrupt_at_b")
def test_an_interrupted_answer_is_remembered_as_far_as_it_was_shown(chat, prompts):
    result = chat(say="abc", stdin=b"One\nTwo\n", terminal=["stdin"])
    assert (result.status, prompts[1]) == (0, "user: One|assistant: ab|user: Two")


@pytest.mark.usefixtures("interrupt_at_b")
def test_an_interrupt_ends_a_piped_conversation(chat, prompts):
    assert chat(say="abc", stdin=b"One\nTwo\n").status == 130
    assert prompts == ["user: One"]


def test_an_interrupt_at_the_prompt_leaves(chat, monkeypatch):
    def interrupted(prompt):
        raise KeyboardInterrupt

    monkeypatch.setattr("builtins.input", interrupted)
    assert chat(terminal=["stdin"]).status == 130


def test_a_model_without_a_template_is_refused_before_any_message(chat, untemplated):
    result = chat(model=untemplated)
    assert result.status == 1
    assert "no default chat template" in result.stderr


def test_thinking_is_dimmed_on_stderr_and_kept_apart_in_the_history(chat, prompts, tmp_path):
    file = tmp_path / "thinks.jinja"
    file.write_text(
        "{% for m in messages %}({{ m.reasoning_content }}){{ m.content }}{% endfor %}<think>"
    )
    flags, say = ("--chat-template", file), "\x1bm</think>Yes"
    result = chat(*flags, say=say, stdin=b"One\nTwo\n", terminal=["stderr"])
    assert result.stdout == "Yes\nYes\n"
    assert "\x1b[2m\\x1b\x1b[0m\x1b[2mm\x1b[0m\n\n" in result.stderr
    assert prompts[1] == "()One(\x1bm)Yes()Two<think>"
    assert chat(*flags, say=say, stdin=b"One\n").stderr.endswith("hello\n\\x1bm\n\n")
