import sys

from bedplate.plugin import BudgetItem, Manifest, MemoryBudget, Probe, hookimpl

manifest = Manifest(contract=1)


@hookimpl
def bedplate_probe():
    if sys.platform != "linux":  # On a card: look for its device file.
        return Probe(present=False, detail="slate needs Linux. Use the cpu device.")
    # Below the priority of cpu, so that it runs only when it is named.
    return Probe(present=True, detail="the host, as a card", priority=-1)


@hookimpl
def bedplate_init_device():
    from bedplate_slate.device import Slate

    return Slate()


@hookimpl
def bedplate_determine_memory(config, device, weights_bytes):
    memory, model = device.memory(), config.model
    # On a card: add `run_step` to the arguments, call it, and read the allocator's peak.
    per_token = 4 * (3 * model.intermediate_size + 8 * model.hidden_size)
    logits = 4 * config.max_rows * model.vocab_size
    sizes = {
        "weights": weights_bytes,
        "other use": max(0, memory.total_bytes - memory.free_bytes - weights_bytes),
        "activations": config.settings.max_num_batched_tokens * per_token + logits,
        "kept free": int(memory.free_bytes * (1 - config.settings.memory_utilization)),
    }
    items = tuple(BudgetItem(name=name, size_bytes=size) for name, size in sizes.items())
    return MemoryBudget(total_bytes=memory.total_bytes, items=items)


@hookimpl
def bedplate_ops(fallback):
    from bedplate_slate.ops import SlateOps

    return SlateOps(fallback)


@hookimpl
def bedplate_wrap_graph(config, runner):
    from bedplate_slate.graphs import Graphs

    return None if config.settings.enforce_eager else Graphs(runner, config)


@hookimpl
def bedplate_warm_up(config, runner, run_step, progress):
    from bedplate.plugin import SequenceShape, WarmUp
    from bedplate_slate.graphs import Graphs

    if config.settings.enforce_eager:
        return None
    while not isinstance(runner, Graphs):
        runner = runner.inner
    for done, size in enumerate(runner.sizes if config.settings.warm_up else (), start=1):
        if size not in runner.inputs:
            run_step([SequenceShape(query_len=1)] * size)
        progress("Capturing graphs", done, len(runner.sizes))
    return WarmUp(summary=f"{len(runner.inputs)} of {len(runner.sizes)} graphs are ready")
