"""A plugin that keeps the logits which each request's tokens were drawn from."""

import numpy as np

from bedplate.plugin import Manifest, hookimpl


class LogitsTap:
    manifest = Manifest(contract=1, name="tap")

    def __init__(self):
        self._rows = {}

    @hookimpl
    def bedplate_logits_processor(self, sequence):
        rows = self._rows[sequence.prompt_token_ids] = []
        return lambda generated, logits: rows.append(logits.copy())

    def logits_of(self, output):
        return np.stack(self._rows[tuple(output.prompt_token_ids)])
