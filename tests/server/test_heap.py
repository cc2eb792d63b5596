"""What the server itself has freed goes back to the system, though the worker is elsewhere."""

import asyncio
import platform
from pathlib import Path
from unittest.mock import AsyncMock, MagicMock

import pytest

from bedplate_server.hosting.model import HostedModel


def resident_kib():
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is asked to trim.")
@pytest.mark.parametrize("change", [HostedModel.sleep, HostedModel.close])
def test_free_pages_go_back_with_a_model(change):
    model = HostedModel(MagicMock(), MagicMock())
    model.backend = AsyncMock()
    pieces = [b"x" * size for size in [32 << 10] * 2048]
    pieces = pieces[::64]  # These keep 62 MiB of holes from the heap's end.
    before = resident_kib()
    asyncio.run(change(model))
    assert before - resident_kib() > 48 << 10
