"""What only a real process shows: its imports, its terminal, signals and pipes."""

import re
import signal
import socket
import subprocess
import sys
import time

import pytest

from support.marks import slow

SHOW_CURSOR, HIDE_CURSOR = "\x1b[?25h", "\x1b[?25l"


def stalling(stage):
    return "--device", "puppet", "-o", "puppet.say=Well", "-o", f"puppet.stall_in={stage}"


def interrupt_cleanly(child):
    child.process.send_signal(signal.SIGINT)
    assert child.finish() == 130
    assert not re.search("Traceback|KeyboardInterrupt|Error", child.seen), child.seen
    assert child.seen.rfind(SHOW_CURSOR) >= child.seen.rfind(HIDE_CURSOR)


@pytest.mark.parametrize("arguments", ["--help", "run --help", "plan --help", "plugins --json"])
def test_questions_import_neither_torch_nor_rich(spawn, monkeypatch, arguments):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    child = spawn(*arguments.split())
    assert child.finish() == 0
    imported = set(re.findall(r"\| +(\w+)\r$", child.seen, re.MULTILINE))
    assert "typer" in imported
    assert not imported & {"torch", "rich"}


def test_ctrl_c_while_importing(spawn, install):
    install("slow", commands={"stall": "stalling:command"})
    child = spawn("stall")
    child.expect("importing")
    interrupt_cleanly(child)


def test_ctrl_c_while_downloading(spawn, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(60)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent_hub.getsockname()[1]}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        child = spawn("run", "someone/tiny", "Hi", "--device", "host")
        with silent_hub.accept()[0]:
            interrupt_cleanly(child)


def test_progress_and_ctrl_c_while_loading(spawn, tiny):
    child = spawn("run", tiny, "Hi", *stalling("warm-up"))
    child.expect("Loading weights")
    child.expect("Rehearsing [bold]")
    child.expect("25%")
    interrupt_cleanly(child)


def test_streaming_and_ctrl_c_while_generating(spawn, tiny):
    child = spawn("run", tiny, "Hi", *stalling("answer"))
    child.expect("Well")
    interrupt_cleanly(child)


@pytest.mark.parametrize("gap_s", [0.01, slow(0.03), slow(0.1)])
def test_a_second_ctrl_c_is_as_clean(spawn, tiny, gap_s):
    child = spawn("run", tiny, "Hi", *stalling("answer"))
    child.expect("Well")
    child.process.send_signal(signal.SIGINT)
    time.sleep(gap_s)
    child.process.send_signal(signal.SIGINT)
    assert child.finish() in (130, -signal.SIGINT)
    assert not re.search("Traceback|KeyboardInterrupt|Error", child.seen), child.seen


def test_a_closed_pipe_ends_quietly_whatever_its_encoding(spawn, tiny, monkeypatch):
    flags = *stalling("answer"), "-o", "puppet.say=🦉"
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    child = spawn("run", tiny, "Hi", *flags, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert child.process.stdout.read(2) == b"?~"
    child.process.stdout.close()
    assert child.process.stderr.read() == b"The vendor's SDK says hello\n"
    assert child.finish() == 1


def test_a_closed_stdin_is_an_empty_one():
    command = ["sh", "-c", '"$0" -m bedplate run ./missing <&-', sys.executable]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.stderr.startswith("Error: The prompt is empty.")


def test_in_a_chat_ctrl_c_stops_the_answer_and_ctrl_d_leaves(spawn, tiny):
    child = spawn("chat", tiny, *stalling("answer"))
    for message in ("One", "Two"):
        child.expect("> ")
        child.type(f"{message}\n")
        child.expect("Well")
        child.process.send_signal(signal.SIGINT)
    child.expect("> ")
    child.type("\x04")
    assert child.finish() == 0
    assert "Traceback" not in child.seen
