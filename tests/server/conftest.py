import contextlib
import functools

import pytest

from server.serving import Server
from support.checkpoints import CHAT_TEMPLATE, make_checkpoint
from support.published import make_chat_checkpoint, template

FLAGS = ("--kv-cache-memory-bytes", "32MiB", "-o", "cpu.threads=1")

TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for message in messages %}{% for call in message.tool_calls or [] %}"
    "called with {{ call.function.arguments.city }};"
    "{% endfor %}{% endfor %}"
    "{{ greeting or '' }}"
)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("served"), max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(TOOLS_TEMPLATE + CHAT_TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def qwen35_model(tmp_path_factory):
    """Its template opens `<think>` itself, and its calls are those of `xml_call`."""
    return make_chat_checkpoint(tmp_path_factory.mktemp("qwen35"), template("Qwen3.5-4B"))


@pytest.fixture(scope="session")
def qwen3_model(tmp_path_factory):
    """It may open `<think>`, and its calls are those of `json_call`."""
    return make_chat_checkpoint(tmp_path_factory.mktemp("qwen3"), template("Qwen-Qwen3-0.6B"))


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory):
    """Return a function that gives a model's server, which starts on first use."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda model: stack.enter_context(
                Server(tmp_path_factory.mktemp("server"), model, *FLAGS)
            )
        )


def _lend(server):
    """Shared, at the default limits. No test may harm it or leave a block held."""
    yield server
    server.wait_until_idle()
    assert server.complete("Hi", max_tokens=1).usage.completion_tokens == 1
    assert "Traceback" not in server.log


@pytest.fixture
def server(_shared_server, tiny_model):
    yield from _lend(_shared_server(tiny_model))


@pytest.fixture
def qwen35_server(_shared_server, qwen35_model):
    yield from _lend(_shared_server(qwen35_model))


@pytest.fixture
def qwen3_server(_shared_server, qwen3_model):
    yield from _lend(_shared_server(qwen3_model))


@pytest.fixture
def start_server(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **keywords: stack.enter_context(
            Server(tmp_path_factory.mktemp("server"), *arguments, **keywords)
        )
