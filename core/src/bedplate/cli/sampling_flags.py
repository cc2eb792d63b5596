"""The common sampling parameters as flags. `SamplingParams` holds their ranges."""

from __future__ import annotations

from bedplate.cli.flags import Flag, FlagGroup
from bedplate.plugin import SamplingParams

SAMPLING_FLAGS = FlagGroup(
    [
        Flag("max_tokens", int, "Most tokens in an answer. Default: until the context ends.", "N"),
        Flag("min_tokens", int, "Fewest tokens in an answer.", "N"),
        Flag("thinking_token_budget", int, "Most tokens of reasoning before an answer.", "N"),
        Flag("temperature", float, "0 takes the likeliest token. Default: the model's, or 1.", "T"),
        Flag("top_k", int, "Choose among this many likeliest tokens.", "N"),
        Flag("top_p", float, "Choose among the likeliest tokens that make up this share.", "P"),
        Flag("min_p", float, "Drop tokens less likely than this share of the likeliest.", "P"),
        Flag("repetition_penalty", float, "Above 1 discourages tokens seen before.", "X"),
        Flag("presence_penalty", float, "Subtracted from tokens that the answer has.", "X"),
        Flag("frequency_penalty", float, "The same, for each time that it has them.", "X"),
        Flag("stop", list[str], "End the answer before this text. Repeat it for several.", "TEXT"),
        Flag("ignore_eos", bool, "Go on past the model's end token."),
    ],
    lambda typed: SamplingParams(**typed),
)
