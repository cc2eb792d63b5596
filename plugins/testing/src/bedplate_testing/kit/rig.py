"""One engine on the device under test, with a way in."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from bedplate import Engine, SamplingParams
from bedplate.plugin import Config
from bedplate_testing.kit.spy import Parts, Spy

ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Rig:
    model: str
    engine: Engine
    spy: Spy

    @property
    def config(self) -> Config:
        return self.engine.plan.config

    def call(self, job: Callable[[Parts], ResultT]) -> ResultT:
        """Run `job` on the engine's thread, the only one that may touch the device.

        A one-token request takes it there, and never reaches the device itself. The job may
        overwrite any block, so prompts from before it must not be used again.
        """
        outcome: Future[ResultT] = Future()

        def run_job() -> None:
            try:
                outcome.set_result(job(self.spy.parts))
            except Exception as error:
                outcome.set_exception(error)

        self.spy.observer.job = run_job
        if self.config.model.task == "generate":
            self.engine.generate([[0]], SamplingParams(max_tokens=1, temperature=0))
        else:
            self.engine.embed([[0]])
        return outcome.result(timeout=0)
