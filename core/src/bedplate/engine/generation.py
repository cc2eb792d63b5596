"""Requests that generate text: from a row of logits to a token, a delta and a completion."""

from __future__ import annotations

from bedplate.engine.outputs import Completion, Delta, FinishReason, Logprob, Output
from bedplate.engine.request import Request, Sequence
from bedplate.engine.sampler import Floats, Sampler, score
from bedplate.engine.stops import StopFilter, TokenRules
from bedplate.engine.tokenizer import Detokenizer, Tokenizer
from bedplate.plugin import RowSampling, SamplingParams
from bedplate.plugin.experimental import Reply, ReplyDelta, ReplyReader


class Generation(Request):
    """A request for `params.n` completions of one prompt."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        max_tokens: int,
        rules: TokenRules,
        tokenizer: Tokenizer | None,
    ) -> None:
        super().__init__(prompt)
        self.params = params
        self.max_tokens = max_tokens
        self.rules = rules
        self._tokenizer = tokenizer
        self.prompt_logprobs: list[Logprob | None] = [None]
        self.num_cached_tokens = 0
        self.completions: list[Completion] = []

    def spell_if_skipped(self, token: int) -> str:
        """Return a token's text if the output leaves it out, so that a stop can match it."""
        tokenizer = self._tokenizer
        if tokenizer and self.params.skip_special_tokens and token in tokenizer.special_tokens:
            return tokenizer.token_bytes(token).decode(errors="replace")
        return ""

    def result(self) -> Output:
        is_scored = self.params.prompt_logprobs is not None
        return Output(
            prompt_token_ids=self.prompt,
            prompt_logprobs=self.prompt_logprobs if is_scored else None,
            num_cached_tokens=self.num_cached_tokens,
            completions=sorted(self.completions, key=lambda completion: completion.index),
        )


class CompletionSequence(Sequence):
    """The sequence that generates one completion. A request's first also scores the prompt."""

    request: Generation

    def __init__(
        self,
        request: Generation,
        index: int,
        sampler: Sampler,
        detokenizer: Detokenizer | None,
        reader: ReplyReader | None,
    ) -> None:
        super().__init__(
            request,
            # The last generated token is never fed back.
            max_len=len(request.prompt) + max(0, request.max_tokens - 1),
            wants_every_row=index == 0 and request.params.prompt_logprobs is not None,
            cache_salt=request.params.cache_salt,
        )
        self._index = index
        self._sampler = sampler
        self._detokenizer = detokenizer
        self._reader = reader
        self._stops = StopFilter(request.rules.stops)
        self._generated: list[int] = []
        self._texts: list[str] = []
        self._logprobs: list[Logprob] | None = None if request.params.logprobs is None else []

    def consume(self, position: int, rows: Floats) -> Delta | None:
        request = self.request
        num_known = len(self.token_ids) - 1 - position
        if num_known:  # These rows predict tokens of the prompt, which they score.
            num_top = request.params.prompt_logprobs or 0
            known = self.token_ids[position + 1 : position + 1 + len(rows)]
            request.prompt_logprobs += [
                score(row, token, num_top) for row, token in zip(rows, known, strict=False)
            ]
            if len(rows) <= num_known:
                return None

        if not request.max_tokens:
            return self._emit("", "length")
        token = self._sampler.sample(rows[-1], self._generated, self._forced_token())
        if self._logprobs is not None:
            self._logprobs.append(score(rows[-1], token, request.params.logprobs or 0))
        return self._emit(*self._append(token))

    def row_sampling(self) -> RowSampling | None:
        if self._logprobs is not None or not self.request.max_tokens:
            return None
        try:
            is_forced = self._forced_token() is not None
        except Exception:  # `consume` meets it again, where it fails only this request.
            return None
        return None if is_forced else self._sampler.row_sampling(len(self._generated))

    def consume_token(self, token: int) -> Delta | None:
        self._sampler.spend_draw()
        return self._emit(*self._append(token))

    def _forced_token(self) -> int | None:
        if self._reader and self._detokenizer and not self._detokenizer.is_mid_character:
            return self._reader.forced_token()
        return None

    def _emit(self, text: str, finish_reason: FinishReason | None) -> Delta | None:
        """Record the text that is now final, and return its delta if the request is streamed."""
        self._texts.append(text)
        parts = ReplyDelta(content=text)
        if reader := self._reader:
            is_last = finish_reason is not None
            is_cut = is_last and not self._has_ended_itself()
            parts = reader.release(len(text), is_last=is_last, is_cut=is_cut)
            if parts.is_done:
                finish_reason = finish_reason or "stop"
        stop_reason = None
        if finish_reason:
            stop_reason = self._finish(finish_reason)
        else:
            self.awaited = self._sampler.prepare(self._generated)
        if not self.request.is_streamed:
            return None
        return Delta(
            index=self._index,
            text=text,
            token_ids=self._generated[-1:],
            logprobs=None if self._logprobs is None else self._logprobs[-1:],
            finish_reason=finish_reason,
            stop_reason=stop_reason,
            content=parts.content,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
        )

    def _has_ended_itself(self) -> bool:
        """Return whether the last token is one of the model's own end tokens."""
        rules, last = self.request.rules, self._generated[-1:]
        return not rules.ends.isdisjoint(last) and rules.stop_ids.isdisjoint(last)

    def _append(self, token: int) -> tuple[str, FinishReason | None]:
        """Add a token. Return the text that is now final, and any reason to finish."""
        request, params = self.request, self.request.params
        if not self._generated:  # The request's sequences share the prompt's list until now.
            self.token_ids = list(self.token_ids)
        self.token_ids.append(token)
        self._generated.append(token)

        is_end = token in request.rules.ends
        is_last = is_end or len(self._generated) == request.max_tokens
        text = ""
        if self._detokenizer:
            text = "" if is_end else self._detokenizer.push(token)
            if is_last:
                text += self._detokenizer.flush()
            if self._reader:
                self._reader.push(None if is_end else token, text)
            text = self._stops.push(
                text,
                may_stop=len(self._generated) > params.min_tokens,
                skipped="" if is_end else request.spell_if_skipped(token),
            )
            if is_last:
                text += self._stops.flush()
        if is_end or self._stops.found:
            return text, "stop"
        return text, "length" if is_last else None

    def _finish(self, finish_reason: FinishReason) -> str | int | None:
        """Add the completion to its request, and return its stop reason."""
        request = self.request
        stop_reason: str | int | None = self._stops.found
        if self._generated and self._generated[-1] in request.rules.stop_ids:
            stop_reason = self._generated[-1]
        if self._index == 0:
            request.num_cached_tokens = self.num_reused or 0
        text = "".join(self._texts)
        reply = self._reader.result() if self._reader else Reply(content=text)
        request.completions.append(
            Completion(
                index=self._index,
                text=text,
                content=reply.content,
                reasoning=reply.reasoning,
                tool_calls=reply.tool_calls,
                num_reasoning_tokens=reply.num_reasoning_tokens,
                token_ids=self._generated,
                finish_reason=finish_reason,
                stop_reason=stop_reason,
                logprobs=self._logprobs,
            )
        )
        self.is_finished = True
        return stop_reason
