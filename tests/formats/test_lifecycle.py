"""Published weights through other devices, ranks, sleep, swaps and saving."""

import pytest
import torch

from bedplate import Engine, ModelError
from formats.gguf_files import dequantised, random_tensors, write_gguf
from formats.packers import quantize_checkpoint
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.oracle import mean_kl
from support.reference_device import ReferenceDevice

TOKEN_IDS = [(7 * n * n + n) % 64 for n in range(24)]


def logits_of(model, **settings):
    with Engine(model, **settings) as engine:
        return engine.logits(TOKEN_IDS)


@pytest.fixture(
    scope="module", params=["gguf", "gptq-desc-act", *map(slow, ("fp8-block", "awq", "ct-mxfp4"))]
)
def pair(request, tmp_path_factory):
    """A quantised model, and its values as a model in float32."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param != "gguf":
        source = make_checkpoint(folder / "source", hidden_size=256, intermediate_size=384)
        wide = folder / "wide"
        return quantize_checkpoint(source, folder / "m", request.param, plain=wide), wide
    tensors = random_tensors()
    wide = write_gguf(folder / "wide.gguf", dequantised(tensors))
    return write_gguf(folder / "m.gguf", tensors), wide


@pytest.fixture
def model(pair):
    return pair[0]


@pytest.fixture(scope="module")
def exact(pair):
    return logits_of(pair[1], plugins=[ReferenceDevice()])


@pytest.fixture(scope="module")
def logits(pair, exact):
    with Engine(pair[0]) as engine:
        assert "dequantised" not in engine.plan.facts
        found = engine.logits(TOKEN_IDS)
    assert mean_kl(exact, found) < 0.004
    return found


def test_a_device_without_the_scheme_gets_the_values_and_the_plan_says_so(model, exact):
    with Engine(model, plugins=[ReferenceDevice()], dtype="float32") as engine:
        assert torch.equal(engine.logits(TOKEN_IDS), exact)
        assert "float32: the device reference takes no such" in engine.plan.facts["dequantised"]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["npu310p", "hpu"])
def test_a_simulated_card_runs_it(model, exact, device):
    with Engine(model, device=device, simulate=True, max_model_len=64, max_num_seqs=2) as engine:
        if (device, engine.plan.config.scheme) == ("hpu", "fp8"):
            # Its activations are rounded too, which tests/hpu/test_fp8.py judges.
            assert "FP8" in engine.plan.facts
            assert "dequantised" not in engine.plan.facts
        else:
            assert mean_kl(exact, engine.logits(TOKEN_IDS)) < 0.004
            assert device in engine.plan.facts["dequantised"]


def test_the_setting_quantization_rounds_again_and_the_plan_says_so(model, exact, logits):
    with Engine(model, quantization="int4") as engine:
        assert mean_kl(exact, engine.logits(TOKEN_IDS)) > 3 * mean_kl(exact, logits)
        assert "a second time" in engine.plan.facts["dequantised"]


@pytest.mark.parametrize(
    "settings", [{"enforce_eager": True}, {"max_num_batched_tokens": 5, "max_num_seqs": 2}]
)
def test_the_logits_do_not_depend_on_how_steps_run(model, logits, settings):
    assert torch.equal(logits_of(model, **settings), logits)


def test_float16_does_not_undo_the_packing(model, exact):
    with Engine(model, dtype="float16") as engine:
        assert "dequantised" not in engine.plan.facts
        assert mean_kl(exact, engine.logits(TOKEN_IDS)) < 0.004


def test_sleeps_and_swaps_keep_every_bit(model, logits, llama):
    def fail(task, done, total):
        if task == "Swapping":
            raise InterruptedError

    with Engine(model) as engine:
        for level in 1, 2:
            engine.sleep(level)
            engine.wake()
            assert torch.equal(engine.logits(TOKEN_IDS), logits)
        with pytest.raises(InterruptedError):
            engine.load(llama, progress=fail)
        assert torch.equal(engine.logits(TOKEN_IDS), logits)
        engine.load(llama)
        engine.load(model)
        assert torch.equal(engine.logits(TOKEN_IDS), logits)


def test_a_file_that_was_replaced_is_not_woken_from_but_can_be_loaded(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    with Engine(path) as engine:
        engine.sleep(2)
        write_gguf(path, random_tensors({}, seed=1))
        with pytest.raises(ModelError, match=r"m\.gguf has changed"):
            engine.wake()
        engine.load(path)
        assert torch.equal(engine.logits(TOKEN_IDS), logits_of(path))
        assert "Q6_K" not in engine.plan.facts["checkpoint"]


def test_a_folder_that_is_loaded_again_is_read_in_its_new_scheme(llama, tmp_path):
    with Engine(quantize_checkpoint(llama, tmp_path, "gptq")) as engine:
        engine.load(quantize_checkpoint(llama, tmp_path, "gptq-v2"))
        engine.sleep(2)
        engine.wake()
        assert torch.equal(engine.logits(TOKEN_IDS), logits_of(tmp_path))


def test_the_new_files_of_a_folder_that_is_loaded_again_are_watched(tmp_path):
    with Engine(make_checkpoint(tmp_path)) as engine:
        (tmp_path / "model.safetensors").unlink()
        engine.load(make_checkpoint(tmp_path, max_shard_size="200KB"))
        engine.sleep(2)
        make_checkpoint(tmp_path, max_shard_size="200KB", seed=1)
        with pytest.raises(ModelError, match=r"model-0.*has changed"):
            engine.wake()


def size_of(path):
    return sum(each.stat().st_size for each in path.glob("*.safetensors")) or path.stat().st_size


def test_a_saved_copy_stays_packed_and_loads_anywhere(model, logits, exact, tmp_path):
    with Engine(model) as engine:
        engine.save_sharded_state(saved := tmp_path / "saved")
    assert size_of(saved) < 1.15 * size_of(model)
    assert torch.equal(logits_of(saved), logits)
    assert torch.equal(logits_of(saved, plugins=[ReferenceDevice()], dtype="float32"), exact)


@pytest.mark.slow
def test_ranks_each_keep_their_share_packed(model, exact, tmp_path):
    """The ranks' shares of the inputs end within a block."""
    ranks = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with Engine(model, **ranks) as engine:
        assert not any("dequantised" in plan.facts for plan in engine.plan.ranks)
        assert mean_kl(exact, logits := engine.logits(TOKEN_IDS)) < 0.004
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        assert torch.equal(engine.logits(TOKEN_IDS), logits)
