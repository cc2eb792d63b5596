import os
import signal
import time
from pathlib import Path

from bedplate import SamplingParams
from bedplate.plugin import Logger, MemoryLimit, Runner, hookimpl
from models.harness import TOKEN_IDS

SMALL = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 48, "block_size": 16}
PROMPTS = [TOKEN_IDS[:1], TOKEN_IDS[5:70], TOKEN_IDS[60:70], TOKEN_IDS[5:50], TOKEN_IDS[90:]]
SCORED = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
ENDLESS = SamplingParams(max_tokens=120, ignore_eos=True)


def answers(engine):
    return [output.logprobs for output in engine.generate(PROMPTS, SCORED)]


def pids_of(engine):
    return [int(plan.facts["process"].split()[0]) for plan in engine.plan.ranks]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for each in lists for child in each.read_text().split()]
    return [*children, *(later for child in children for later in descendants(child))]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def saboteur(folder):
    """Return an add-on for which a file such as `1.step.kill` is an order to that rank, once."""

    def meet(config, place):
        for order in Path(folder).glob(f"{config.placement.rank}.{place}.*"):
            order.unlink()
            Logger("saboteur").warning(f"{time.time()}")
            if order.suffix == ".raise":
                raise RuntimeError(f"sabotaged {place}")
            if seconds := {".hang": 600, ".dawdle": 1}.get(order.suffix):
                time.sleep(seconds)
            else:
                os.kill(os.getpid(), signal.SIGKILL if order.suffix == ".kill" else signal.SIGSTOP)

    class Sabotaged(Runner):
        num_steps = 0

        def run(self, step):
            meet(self.model.config, "step" if step.kind == "real" else "dummy")
            self.num_steps += step.kind == "real"
            return self.inner.run(step)

        def check_sleep(self):
            meet(self.model.config, "sleep")

        def counters(self):
            rank = self.model.config.placement.rank
            return {**self.inner.counters(), f"steps of {rank}": self.num_steps}

    class Saboteur:
        @hookimpl
        def bedplate_environment(self, config):
            meet(config, "environment")

        @hookimpl
        def bedplate_wrap_graph(self, config, runner):
            meet(config, "wrap")
            return Sabotaged(runner)

        @hookimpl(wrapper=True)
        def bedplate_allocate_cache(self, config):
            meet(config, "allocate")
            return (yield)

        @hookimpl
        def bedplate_limit_memory(self, config, cost):
            if Path(folder, f"{config.placement.rank}-is-poor").exists():
                return MemoryLimit(cache_bytes=cost.total_bytes(9), reason="it is poor")
            return None

    return Saboteur()
