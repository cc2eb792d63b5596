import gc
import os

import pytest
from loguru import logger

from support import kernels

# Tests run side by side, where OpenMP's spinning threads would starve those with work to do.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# As in Bedplate's own processes, since collecting the tests imports large libraries.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    for option in "kernels", "arithmetic":
        parser.addoption(f"--cpu-{option}", help=f"the default of cpu.{option}")


def pytest_configure(config):
    for option in "kernels", "arithmetic":
        if value := config.getoption(f"--cpu-{option}"):
            kernels.make_default(option, value)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    # Sleeps and swaps collect garbage, which is quick once the libraries' objects are left out.
    gc.collect()
    gc.freeze()


@pytest.fixture
def warnings():
    messages = []
    sink = logger.add(lambda line: messages.append(line.record["message"]), level="WARNING")
    logger.enable("bedplate")
    yield messages
    logger.disable("bedplate")
    logger.remove(sink)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny checkpoint in bfloat16."""
    from support.checkpoints import make_checkpoint  # It imports torch, which reads the variable.

    return make_checkpoint(tmp_path_factory.mktemp("llama"), dtype="bfloat16")
