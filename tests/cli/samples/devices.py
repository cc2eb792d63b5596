"""Devices for the command line to find."""

import time

from bedplate.plugin import (
    Adjustment,
    BudgetItem,
    Logger,
    Manifest,
    MemoryBudget,
    MemoryLimit,
    Options,
    Probe,
    WarmUp,
    hookimpl,
)
from support.reference_device import FixedMemoryDevice, ReferenceDevice

MIB = 1 << 20
HOSTILE = "[bold]x[/red] :smile: \x1b[2J"
"""Markup, an emoji code and a control sequence, none of which may be obeyed."""

reference = ReferenceDevice()


class PuppetOptions(Options):
    say: str | None = None
    """Every answer."""
    stall_in: str | None = None
    """`warm-up`, or `answer`: at its end, when it has been said."""


class Described(FixedMemoryDevice):
    def describe(self):
        return {"threads": "3", "chip": HOSTILE}


class Puppet(ReferenceDevice):
    """Has something to show in every part of a plan, and answers as its options say."""

    manifest = Manifest(contract=1, options=PuppetOptions)

    @hookimpl
    def bedplate_probe(self):
        print("The vendor's SDK says hello")
        return Probe(present=True, detail="on strings", priority=-1)

    @hookimpl
    def bedplate_adjust_config(self, config):
        self.options = config.options(PuppetOptions)
        return [Adjustment(setting="block_size", value=32, reason="the kernels work in 32s")]

    @hookimpl
    def bedplate_init_device(self):
        Logger("puppet").debug("pulling the strings")
        return Described(self.total_bytes)

    @hookimpl
    def bedplate_determine_memory(self):
        items = [("weights", 16 * MIB), ("activations", 8 * MIB)]
        return MemoryBudget(
            total_bytes=64 * MIB,
            items=tuple(BudgetItem(name=name, size_bytes=size) for name, size in items),
        )

    @hookimpl
    def bedplate_limit_memory(self):
        return MemoryLimit(cache_bytes=32 * MIB, reason="the stage is small")

    @hookimpl
    def bedplate_warm_up(self, progress):
        while self.options.stall_in == "warm-up":
            progress("Rehearsing [bold]", 1, 4)
            time.sleep(0.01)
        return WarmUp(summary="rehearsed 4 scenes", seconds=1.25)

    @hookimpl
    def bedplate_logits_processor(self, sequence):
        if self.options.say is None:
            return None
        script = sequence.tokenizer.encode(self.options.say).ids
        (filler,) = sequence.tokenizer.encode("~").ids

        def dictate(generated, logits):
            if len(generated) < len(script):
                token_id = script[len(generated)]
            elif self.options.stall_in == "answer":
                time.sleep(0.25)  # A step cannot be interrupted, so no single one may wait long.
                token_id = filler
            else:
                token_id = min(sequence.end_token_ids)
            logits[:] = float("-inf")
            logits[token_id] = 0

        return dictate


class Absent(ReferenceDevice):
    @hookimpl
    def bedplate_probe(self):
        return Probe(present=False, detail=f"no card: {HOSTILE}")


puppet = Puppet()
absent = Absent()
