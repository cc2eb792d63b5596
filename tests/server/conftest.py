import contextlib

import pytest

from server.serving import Server
from support.checkpoints import CHAT_TEMPLATE, make_checkpoint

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
def _tiny_server(tiny_model, tmp_path_factory):
    flags = ("--kv-cache-memory-bytes", "32MiB", "-o", "cpu.threads=1")
    with Server(tmp_path_factory.mktemp("server"), tiny_model, *flags) as server:
        yield server


@pytest.fixture
def server(_tiny_server):
    """Shared, at the default limits. No test may harm it or leave a block held."""
    yield _tiny_server
    _tiny_server.wait_until_idle()
    assert _tiny_server.complete("Hi", max_tokens=1).usage.completion_tokens == 1
    assert "Traceback" not in _tiny_server.log


@pytest.fixture
def start_server(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **keywords: stack.enter_context(
            Server(tmp_path_factory.mktemp("server"), *arguments, **keywords)
        )
