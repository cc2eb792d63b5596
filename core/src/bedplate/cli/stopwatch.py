"""Times an engine as its caller sees it: scheduling, sampling and detokenising count."""

from __future__ import annotations

import time

from bedplate import Engine, EngineError, SamplingParams
from bedplate.cli.workloads import Timing


def time_requests(engine: Engine, prompts: list[list[int]], new_tokens: int) -> Timing:
    """Greedily continue each prompt by exactly `new_tokens`.

    Only a lone request is streamed. The tokens of several all arrive at the end.
    """
    # Of a checkpoint's sampling defaults, only the penalty would act on greedy decoding.
    params = SamplingParams(
        max_tokens=new_tokens, temperature=0, repetition_penalty=1, ignore_eos=True
    )
    started = time.perf_counter()
    if len(prompts) == 1:
        with engine.stream(prompts[0], params) as stream:
            arrivals = [time.perf_counter() for delta in stream if delta.token_ids]
        assert stream.output
        outputs = [stream.output]
    else:
        outputs = engine.generate(prompts, params)
        arrivals = [time.perf_counter()]
    if (fewest := min(len(output.token_ids) for output in outputs)) != new_tokens:
        raise EngineError(
            f"A request ended after {fewest} of its {new_tokens} tokens, so its time says nothing. "
            "Disable the plugin that ends it."
        )
    return Timing(arrivals[0] - started, arrivals[-1] - started)
