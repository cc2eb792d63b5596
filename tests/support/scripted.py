"""An add-on that has a model say what a test gives it, as far as other processors allow."""

from bedplate import SamplingParams
from bedplate.plugin import Manifest, hookimpl


class Script:
    manifest = Manifest(contract=1, name="script")

    @hookimpl
    def bedplate_logits_processor(self, params, sequence):
        script = params.extra.get("script")
        if script is None:
            return None
        if isinstance(script, str):
            script = sequence.tokenizer.encode(script, add_special_tokens=False).ids
        tokens, end = list(script), min(sequence.end_token_ids)

        def prefer(generated, logits):
            """Once a grammar has turned it from its script, the model ends as soon as it may."""
            is_on_script = len(generated) < len(tokens) and tokens[: len(generated)] == generated
            logits[tokens[len(generated)] if is_on_script else end] += 1e4

        return prefer


def saying(script, **params):
    """Return parameters with which a model under `Script` says this text, or these token ids."""
    extra = {"script": script, **params.pop("extra", {})}
    return SamplingParams(**{"temperature": 0, "max_tokens": 600, **params}, extra=extra)
