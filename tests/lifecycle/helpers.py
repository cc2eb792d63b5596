import threading
from collections import Counter
from weakref import WeakSet

from bedplate import SamplingParams
from bedplate.plugin import Manifest, Runner, hookimpl

SMALL = {"device": "cpu", "max_num_seqs": 2, "max_num_batched_tokens": 128}
PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=3)
PROMPT = [(7 * i + i * i) % 290 + 3 for i in range(300)]
PATIENCE_S = 60
STASH_SIZE = 4  # the runners that docs/lifecycle.md says are kept

WORKER_HOOKS = (
    *("environment", "ops", "wrap_graph", "cache_cost", "determine_memory"),
    *("limit_memory", "allocate_cache", "warm_up"),
)


def answer(engine, length=100):
    """Return something that differs if any logit does."""
    (output,) = engine.generate([PROMPT[:length]], PARAMS)
    return output.logprobs


class Saboteur:
    """Fails where `arm` says. It also sees which runners and caches are open."""

    manifest = Manifest(contract=1, name="saboteur")

    def __init__(self):
        self.faults = Counter()
        self.calls = Counter()
        self.runners, self.caches = set(), WeakSet()
        self.gate = None
        self.stepped = threading.Event()

    def arm(self, place, times=1):
        self.faults[place] = times

    def meet(self, place):
        self.calls[place] += 1
        if self.faults[place] > 0:
            self.faults[place] -= 1
            raise RuntimeError(f"sabotaged {place}")

    @property
    def open_caches(self):
        return [cache for cache in self.caches if cache.layers]

    @hookimpl(specname="bedplate_wrap_graph")
    def bedplate_watch(self, runner):
        saboteur = self

        class Watched(Runner):
            def run(self, step):
                if step.kind == "real" and saboteur.gate:
                    saboteur.stepped.set()
                    assert saboteur.gate.wait(PATIENCE_S)
                return super().run(step)

            def bind(self, cache):
                saboteur.caches.add(cache)
                super().bind(cache)
                saboteur.meet("bind")

            def release(self, tags):
                super().release(tags)
                saboteur.meet("release")

            def restore(self, tags):
                super().restore(tags)
                saboteur.meet("restore")

            def close(self):
                saboteur.runners.remove(self)
                super().close()

        watched = Watched(runner)
        self.runners.add(watched)
        return watched


def _failing_afterwards(name):
    def wrapper(self):
        result = yield
        self.meet(name)
        return result

    return hookimpl(wrapper=True)(wrapper)


for _name in (*WORKER_HOOKS, "models", "adjust_config"):
    setattr(Saboteur, f"bedplate_{_name}", _failing_afterwards(_name))
