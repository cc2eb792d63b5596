import threading
import time
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from bedplate import Engine
from bedplate.plugin import Manifest, Runner, hookimpl
from support.checkpoints import make_checkpoint
from support.reference_device import ReferenceDevice

# Only a failing test ever waits this long.
PATIENCE_S = 60


class Observer:
    """A plugin that records real steps, and can hold them back or tamper with their logits."""

    manifest = Manifest(contract=1, name="observer")

    def __init__(self):
        self.steps = []
        self.on_step = lambda step, logits: None
        self.threads = set()
        self.is_closed = False
        self._permits = None

    def hold(self):
        """From now on, each step waits for `allow`."""
        self._permits = threading.Semaphore(0)

    def allow(self, count):
        self._permits.release(count)

    def let_go(self):
        permits, self._permits = self._permits, None
        if permits:
            permits.release()

    @hookimpl
    def bedplate_wrap_graph(self, runner):
        observer = self
        observer.threads.add(threading.current_thread())

        class Observed(Runner):
            def run(self, step):
                observer.threads.add(threading.current_thread())
                observer.steps.append(step)
                if permits := observer._permits:
                    assert permits.acquire(timeout=PATIENCE_S)
                logits = self.inner.run(step).clone()
                observer.on_step(step, logits)
                return logits

            def close(self):
                observer.threads.add(threading.current_thread())
                observer.is_closed = True
                self.inner.close()

        return Observed(runner)


class Processing:
    """A plugin that runs whatever processor a request brings."""

    manifest = Manifest(contract=1, name="processing")

    @hookimpl
    def bedplate_logits_processor(self, params):
        return params.extra.get("processing")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def engine(tiny):
    """Shared by the tests that leave it as they found it."""
    with Engine(tiny, plugins=[ReferenceDevice(), Processing()], max_model_len=64) as engine:
        yield engine


@pytest.fixture
def observer():
    observer = Observer()
    yield observer
    observer.let_go()


@pytest.fixture
def plugins(observer):
    return [ReferenceDevice(), observer, Processing()]


@pytest.fixture
def start(tiny, observer, plugins):
    engines = []

    def start(folder=tiny, **settings):
        engines.append(Engine(folder, plugins=plugins, **settings))
        return engines[-1]

    yield start
    observer.let_go()
    for engine in engines:
        engine.close()


@pytest.fixture
def wait_until():
    def wait_until(condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.001)

    return wait_until


def _hub_folder(name, *files):
    for file in ("config.json", "generation_config.json", "tokenizer_config.json", *files):
        hf_hub_download(name, file)
    return Path(hf_hub_download(name, "tokenizer.json")).parent


@pytest.fixture(scope="session")
def smollm_folder():
    return _hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct", "special_tokens_map.json")


@pytest.fixture(scope="session")
def gpt2_folder():
    return _hub_folder("openai-community/gpt2")


@pytest.fixture(scope="session")
def llama2_folder(tmp_path_factory):
    """A tokenizer in Llama 2's format: a BOS token, marked spaces, and bytes as the fallback."""
    merges = [("▁", letter) for letter in "abcdehilorstw"] + [("▁h", "i"), ("▁", "▁"), ("l", "l")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*"▁abcdehilorstw<>/", *("".join(pair) for pair in merges)]
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in tokens[:3]])
    folder = tmp_path_factory.mktemp("llama2")
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}'
    )
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}"
        "{% endfor %}bot:"
    )
    return folder


@pytest.fixture(scope="session", params=["smollm", "gpt2", "llama2"])
def text_folder(request):
    return request.getfixturevalue(f"{request.param}_folder")
