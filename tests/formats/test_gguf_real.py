"""Real models, converted and quantised by llama.cpp, against transformers on the same files."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from bedplate import Engine, SamplingParams
from benchmarks.peers import llama_cpp
from benchmarks.peers.store import checkpoint, run
from formats.gguf_files import convert
from support.oracle import PROSE, mean_kl, oracle_logits, prose_tokens
from support.published import locked

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def converted(model, path, kind):
    convert([checkpoint(model), "--outtype", kind, "--outfile", path])
    return path


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    return converted(SMOLLM2, tmp_path_factory.mktemp("smollm2") / "bf16.gguf", "bf16")


def test_a_file_chats_as_its_original_does_and_so_does_its_saved_copy(smollm2, tmp_path):
    def answer(engine):
        [output] = engine.chat(QUESTION, SamplingParams(temperature=0, max_tokens=20))
        return output.prompt_token_ids, output.content, output.finish_reason

    with Engine(SMOLLM2) as engine:
        expected = answer(engine)
        assert expected[1:] == ("The capital of France is Paris.", "stop")
        engine.load(smollm2)
        assert answer(engine) == expected
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        assert answer(engine) == expected


# Rows of 576 take no K type, so in those files only `down` has it, and the rest have a fallback.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_type", "kind"),
    [
        *((kind, kind) for kind in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")),
        *((kind, kind) for kind in ("Q2_K", "Q6_K", "IQ4_NL", "IQ4_XS", "IQ3_S")),
        *((f"{kind}_S", kind) for kind in ("Q3_K", "Q4_K", "Q5_K")),
        ("MXFP4_MOE", "MXFP4"),
    ],
)
def test_each_type_matches_transformers_on_its_values(smollm2, tmp_path, file_type, kind):
    path, token_ids = tmp_path / "model.gguf", prose_tokens(SMOLLM2, 384)
    command = locked(llama_cpp.python), "-m", "benchmarks.peers.quantise_gguf"
    # Some files would otherwise have none of the type. MXFP4 is made only for experts.
    forced = {"MXFP4": ["attn|ffn=MXFP4"], "Q2_K": ["ffn_down=Q2_K"]}.get(kind, [])
    run(*command, smollm2, path, file_type, *forced, variables=locked(llama_cpp.library))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, dtype=torch.float32
    )
    with torch.no_grad():
        expected = model(torch.tensor([token_ids])).logits[0]
    with Engine(path) as engine:
        assert f"of {kind}" in engine.plan.facts["checkpoint"]
        assert ("widened" in engine.plan.facts) == (kind == "IQ3_S")
        divergence = mean_kl(expected, engine.logits(token_ids))
    path.unlink()
    print(f"{kind}: mean KL {divergence:.2g}")
    assert divergence < 0.004


@pytest.mark.slow
def test_gpt2_matches_its_original(tmp_path):
    name = "openai-community/gpt2"
    token_ids = prose_tokens(name, 128)
    # The converter fails on the masks that the published file has among its weights.
    for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        kind.from_pretrained(name).save_pretrained(tmp_path)
    with Engine(converted(str(tmp_path), tmp_path / "gpt2.gguf", "f32")) as engine:
        assert engine.tokenize(PROSE)[:128] == token_ids
        assert mean_kl(oracle_logits(name, token_ids), engine.logits(token_ids)) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "least"), [("f32", 0.999999), ("q8_0", 0.999)])
def test_an_embedding_model_matches_sentence_transformers(tmp_path, kind, least):
    texts = ["Héllo, wörld!", *PROSE.split("\n\n")[:3]]
    with Engine(converted(MINILM, tmp_path / "minilm.gguf", kind)) as engine:
        vectors = np.asarray(engine.embed(texts))
    assert (vectors * SentenceTransformer(MINILM).encode(texts)).sum(axis=1).min() > least
