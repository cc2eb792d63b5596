"""Runs each model through the installed Xlite, and prints what CANN's libraries counted."""

import ctypes
import json
import sys

from bedplate import Engine, SamplingParams
from bedplate.plugin import FEATURES, Manifest, Runner, hookimpl

SMALL = {"max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 4, "warm_up": False}


class WithoutNans(Runner):
    """No kernel runs, so Xlite's output stays as it was allocated."""

    def run(self, step):
        return self.inner.run(step).nan_to_num()


class OnCann:
    """Sends the stand-in `acl` to the libraries that Xlite calls."""

    manifest = Manifest(contract=1, features=frozenset(FEATURES))

    @hookimpl
    def bedplate_wrap_graph(self, runner):
        return WithoutNans(runner)

    @hookimpl(wrapper=True)
    def bedplate_init_device(self):
        device = yield
        import acl

        acl.rt.set_device = ctypes.CDLL("libascendcl.so").aclrtSetDevice
        return device


def counts():
    library = ctypes.CDLL("libascendcl.so")
    names = ("sets", "resets", "launches")
    return {name: ctypes.c_long.in_dll(library, name).value for name in names}


def main(mode, *models):
    options = {"xlite.mode": mode, "xlite-simulator.version": "installed"}
    settings = {"device": "npu", "runner": "xlite", "simulate": True, "executor": "in-process"}
    params = SamplingParams(max_tokens=4, ignore_eos=True, temperature=0)
    for model in models:
        with Engine(model, options=options, plugins=[OnCann()], **settings, **SMALL) as engine:
            steps, launches = engine.stats().counters["xlite_steps"], counts()["launches"]
            engine.generate([[5, 6, 7]], params)
            engine.sleep()
            engine.wake()
            engine.generate([[8] * 20], params)
            report = counts() | {"torch": sys.modules["torch"].__version__}
            report["launches"] -= launches
            report["xlite"] = sys.modules["xlite._C"].__file__
            report["steps"] = engine.stats().counters["xlite_steps"] - steps
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
