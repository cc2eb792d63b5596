import re

import pytest

from bedplate import SamplingParams
from cli.samples.devices import HOSTILE

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


@pytest.fixture
def run(bedplate, tiny):
    def run(*arguments, model=tiny, **streams):
        flags = "--device", "host", "--max-tokens", 8, "--temperature", 0, "--ignore-eos"
        return bedplate("run", model, *flags, *arguments, **streams)

    return run


@pytest.fixture
def say(bedplate, tiny):
    def say(text, *arguments, **streams):
        flags = "--device", "puppet", "-o", f"puppet.say={text}"
        return bedplate("run", tiny, "Hi", *flags, *arguments, **streams)

    return say


def test_stdout_gets_the_answer_alone_and_stderr_the_timings(run, library):
    (expected,) = library.chat([{"role": "user", "content": "Hi"}], GREEDY)
    result = run("Hi")
    assert (result.status, result.stdout) == (0, expected.text + "\n")
    assert re.fullmatch(
        rf"host: {len(expected.prompt_token_ids)} tokens in, 8 out; "
        r"load [\d.]+ s, first token \d+ ms, [\d.]+ tokens/s",
        result.stderr.splitlines()[-1],
    )


def test_raw_leaves_out_the_template(run, library):
    (expected,) = library.generate("Hi", GREEDY)
    result = run("Hi", "--raw", "--json")
    answer = result.json()
    assert answer["prompt_token_ids"] == expected.prompt_token_ids
    assert (answer["text"], answer["token_ids"]) == (expected.text, expected.token_ids)
    assert (answer["finish_reason"], answer["simulated"]) == ("length", False)
    assert all(figure > 0 for figure in answer["timings"].values())
    assert result.stderr == ""


def test_the_system_message_opens_the_conversation(run, library):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    answer = run("Hi", "--system", "Be brief", "--json").json()
    assert answer["prompt_token_ids"] == library.chat_prompt(messages)


def test_a_model_without_a_template_continues_the_text(run, untemplated, library):
    answer = run("Hi", "--json", model=untemplated).json()
    assert answer["prompt_token_ids"] == library.tokenize("Hi")


def test_a_system_message_is_never_dropped(run, untemplated):
    assert "chat template" in run("Hi", "--system", "Be brief", model=untemplated).error()
    assert "--raw" in run("Hi", "--system", "Be brief", "--raw").error()


def test_a_prompt_too_long_for_the_template_is_refused_and_not_run_raw(run):
    assert "the context holds 12" in run("Hi", "--max-model-len", 12).error()


def test_a_seed_repeats_a_sampled_answer(run):
    first, again, other = (run("Hi", "--temperature", 1, "--seed", n).stdout for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "piped",
    [
        "Café\nau lait".encode(),
        "Café\nau lait\n".encode(),
        "Café\r\nau lait\r\n\r\n".encode("utf-8-sig"),
        "Café\rau lait\r".encode(),
    ],
)
def test_piped_text_is_the_same_prompt_however_it_was_saved(run, library, piped):
    answer = run("--raw", "--json", stdin=piped).json()
    assert answer["prompt_token_ids"] == library.tokenize("Café\nau lait")


def test_a_dash_reads_even_a_terminal(run, library):
    answer = run("-", "--raw", "--json", stdin=b"Hi\n", terminal=["stdin"]).json()
    assert answer["prompt_token_ids"] == library.tokenize("Hi")


def test_a_missing_prompt_does_not_wait_on_a_terminal(run):
    assert "Give a PROMPT" in run(stdin=b"Hi\n", terminal=["stdin"]).error()


@pytest.mark.parametrize(
    ("arguments", "piped", "complaint"),
    [
        ([], "Café au lait".encode("latin-1"), "not UTF-8 (byte 0xe9"),
        ([], "Hi".encode("utf-16"), "not UTF-8"),
        ([], b"\xef\xbb\xbf\r\n", "empty"),
        ([""], b"Hi", "empty"),
        (["Hi", "--top-p", 2], b"", "top_p=2.0"),
        (["Hi", "--temperature", "nan"], b"", "temperature=nan"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_looked_for(run, arguments, piped, complaint):
    assert complaint in run(*arguments, stdin=piped, model="./missing").error()


def test_a_missing_model_is_one_line(run):
    assert "./missing" in run("Hi", model="./missing").error()


def test_a_cut_answer_says_what_cut_it(say):
    assert "cut" not in say("abcdef").stderr
    assert "cut at --max-tokens 3" in say("abcdef", "--max-tokens", 3).stderr
    assert "context of 4 tokens" in say("abcdef", "--raw", "--max-model-len", 4).stderr


def test_each_stop_string_counts(say):
    answer = say("one, two; three", "--stop", ",", "--stop", ";", "--json").json()
    assert (answer["text"], answer["stop_reason"]) == ("one", ",")


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_tokens_give_no_rate(say, count):
    assert "tokens/s" not in say("abc", "--max-tokens", count).stderr
    timings = say("abc", "--max-tokens", count, "--json").json()["timings"]
    assert timings["tokens_per_second"] is None
    assert (timings["first_token_seconds"] is None) == (count == 0)


def test_a_terminal_gets_markup_as_it_is_and_no_control_characters(say):
    result = say(f"{HOSTILE}\r\n\t\x9b\x07🦉", terminal=["stdout"])
    assert result.stdout == "[bold]x[/red] :smile: \\x1b[2J\n\t\\x9b\\x07🦉\n"


def test_a_pipe_and_json_get_the_exact_text(say):
    text = f"{HOSTILE}\r\n\x7f\x9b🦉"
    assert say(text).stdout == text + "\n"
    assert say(text, "--json", terminal=["stdout"]).json()["text"] == text


@pytest.mark.usefixtures("simulated")
def test_a_simulated_run_says_so_and_reports_no_speed(say):
    summary = say("abc").stderr.splitlines()[-1]
    assert re.fullmatch(r"puppet \(simulated\): \d+ tokens in, 4 out", summary)
    answer = say("abc", "--json").json()
    assert (answer["simulated"], answer["timings"]) == (True, None)


def test_warnings_show_by_default_and_each_v_shows_more(say):
    quiet, more, most = (say("a", "--block-size", 8, *v).stderr for v in ([], ["-v"], ["-vv"]))
    assert "Warning: puppet changed block_size from 8 to 32" in quiet
    assert "Info: " not in quiet
    assert "Info: load the weights" in more
    assert "pulling the strings" not in more
    assert "Debug: puppet: pulling the strings" in most


def test_progress_shows_only_on_a_terminal(run):
    assert "Loading weights" not in run("Hi").stderr
    result = run("Hi", "--json", terminal=["stderr"])
    assert "Loading weights" in result.stderr
    assert result.json()["finish_reason"] == "length"
