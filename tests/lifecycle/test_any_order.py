"""Whatever has happened to an engine, it answers as a fresh one would, and leaks nothing."""

import threading

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from bedplate import BedplateError, Engine, EngineError
from lifecycle.helpers import SMALL, STASH_SIZE, Saboteur, answer

BOTH = frozenset({"weights", "kv_cache"})
LENGTHS = 3, 150


def test_any_order_of_calls(first, edited, other):
    choices = [(first, None), (edited, None), (other, None), (first, "int8")]
    expected = {}
    for choice in choices:
        with Engine(choice[0], quantization=choice[1], **SMALL) as fresh:
            expected[choice] = {length: answer(fresh, length) for length in LENGTHS}
    threads = threading.active_count()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.saboteur = Saboteur()
            self.start()

        def start(self):
            self.engine = Engine(first, plugins=[self.saboteur], **SMALL)
            self.model, self.held = choices[0], BOTH

        @rule(length=st.sampled_from(LENGTHS))
        def generate(self, length):
            if self.held == BOTH:
                assert answer(self.engine, length) == expected[self.model][length]
            else:
                with pytest.raises(EngineError, match="asleep" if self.model else "No model"):
                    answer(self.engine, length)

        @rule(level=st.sampled_from([1, 2]))
        def sleep(self, level):
            self.engine.sleep(level)
            self.held = frozenset()

        @precondition(lambda self: self.model)
        @rule(tags=st.sampled_from([["weights"], ["kv_cache"], sorted(BOTH)]))
        def wake(self, tags):
            self.engine.wake(tags)
            self.held = self.held.union(tags)
            self.generate(LENGTHS[1])

        @rule(choice=st.sampled_from(choices))
        def load(self, choice):
            self.engine.load(choice[0], quantization=choice[1])
            self.model, self.held = choice, BOTH
            self.generate(LENGTHS[1])

        @rule(
            choice=st.sampled_from(choices),
            place=st.sampled_from(["adjust_config", "determine_memory", "bind", "warm_up"]),
        )
        def fail_to_load(self, choice, place):
            self.saboteur.arm(place)
            with pytest.raises(BedplateError, match=f"sabotaged {place}"):
                self.engine.load(choice[0], quantization=choice[1])
            self.generate(LENGTHS[1])

        @rule()
        def unload(self):
            self.engine.unload()
            self.model, self.held = None, frozenset()

        @rule()
        def close_and_start_again(self):
            self.teardown()
            with pytest.raises(EngineError, match="closed"):
                self.engine.wake()
            self.start()

        @invariant()
        def holds_only_what_it_should(self):
            assert self.engine.asleep == (self.model is not None and self.held != BOTH)
            assert len(self.saboteur.open_caches) == ("kv_cache" in self.held)
            assert len(self.saboteur.runners) <= STASH_SIZE + 1
            assert self.count_models_with_weights() == ("weights" in self.held)

        def count_models_with_weights(self):
            models = [runner.model for runner in self.saboteur.runners]
            return sum(any(w.data is not None for w in m.weights.values()) for m in models)

        def teardown(self):
            self.engine.close()
            assert (self.saboteur.runners, self.saboteur.open_caches) == (set(), [])
            assert threading.active_count() <= threads

    run_state_machine_as_test(
        Machine,
        settings=settings(
            max_examples=8, stateful_step_count=20, deadline=None, derandomize=True, database=None
        ),
    )
