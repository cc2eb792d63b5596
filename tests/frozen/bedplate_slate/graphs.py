from bedplate.plugin import Runner


class Graphs(Runner):
    def __init__(self, inner, config):
        super().__init__(inner)
        self.sizes = [size for size in (1, 2, 4, 8) if size <= config.settings.max_num_seqs]
        self.inputs = {}
        self._table_len = config.max_blocks_per_seq
        self._compiles = 0

    def run(self, step):
        size = next((size for size in self.sizes if size >= len(step.query_lens)), None)
        if size is None or not step.is_decode:
            return self.inner.run(step)
        batch = self.model.ops.prepare(step.padded(self._cache, size, self._table_len), self._cache)
        if size not in self.inputs:
            self.inputs[size] = batch  # On a card: capture the forward pass here.
            self._compiles += 1
        for fixed, new in zip(self.inputs[size].tensors(), batch.tensors(), strict=True):
            fixed.copy_(new)
        logits = self.model.forward(self.inputs[size], self._cache)  # On a card: replay it.
        return logits[list(step.rows)]

    def bind(self, cache):
        self._cache = cache
        super().bind(cache)

    def release(self, tags):
        self.inputs.clear()  # Graphs hold the addresses of what is about to be freed.
        if "kv_cache" in tags:
            self._cache = None
        super().release(tags)

    def counters(self):
        return {**super().counters(), "compiles": self._compiles}
