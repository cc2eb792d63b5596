"""The tokenizer, chat and pooling come from plugins, which others can replace."""

import numpy as np
import pytest
import tokenizers

from bedplate import ChatPrompt, Engine, ModelError, RequestError, SamplingParams, SettingsError
from bedplate.plugin import ReplyFormat, ReplySpec, hookimpl
from bedplate.plugin.experimental import Chat, LoadedTokenizer, PoolingConfig
from support.checkpoints import make_checkpoint

HI = [{"role": "user", "content": "Hi"}]
SHORT = SamplingParams(max_tokens=2, ignore_eos=True)


class Words(Chat):
    reply_format = ReplyFormat(name="words", signs=())

    @hookimpl
    def bedplate_tokenizer(self):
        model = tokenizers.models.WordLevel({"?": 0, "Hi": 1}, unk_token="?")
        return LoadedTokenizer(backend=tokenizers.Tokenizer(model))

    @hookimpl
    def bedplate_chat(self):
        return self

    def encode(self, messages, options, max_len):
        return ChatPrompt([7, 8], ReplySpec(format=self.reply_format, markers={}), may_reason=True)

    def reply_reader(self, reply, *, skips_special, thinking_budget):
        return None


class Counting:
    @hookimpl
    def bedplate_pooling(self):
        return PoolingConfig(pool=lambda states, first: np.float32([len(states)]), max_tokens=9)


def test_another_plugins_tokenizer_and_chat_come_first(llama):
    with Engine(llama, plugins=[Words()]) as engine:
        assert engine.tokenize("Hi") == [1]
        assert engine.chat(HI, SHORT)[0].prompt_token_ids == [7, 8]
        assert engine.plan.reply_format.name == "words"


def test_another_plugins_pooling_comes_first_and_some_plugin_must_answer(tmp_path):
    folder = make_checkpoint(tmp_path, "bert")
    with Engine(folder, plugins=[Counting()]) as engine:
        assert (engine.embed([5, 6, 7]).tolist(), engine.plan.max_model_len) == ([[3]], 9)
    with pytest.raises(SettingsError, match=r"'builtin-pooling'.*disabled_plugins"):
        Engine(folder, disabled_plugins="builtin-pooling")


def test_without_the_tokenizer_only_token_ids_work(llama):
    with Engine(llama, disabled_plugins="builtin-tokenizer") as engine:
        assert len(engine.generate([5, 6], SHORT)[0].token_ids) == 2
        for call in (lambda: engine.generate("Hi"), lambda: engine.chat(HI)):
            with pytest.raises(RequestError, match=r"'builtin-tokenizer'.*disabled_plugins"):
                call()


def test_without_the_chat_only_plain_prompts_work(llama, tmp_path):
    with Engine(llama, disabled_plugins="builtin-chat") as engine:
        assert len(engine.generate("Hi", SHORT)[0].token_ids) == 2
        for call in (lambda: engine.chat(HI), lambda: engine.has_chat_template):
            with pytest.raises(RequestError, match=r"'builtin-chat'.*disabled_plugins"):
                call()
    with pytest.raises(SettingsError, match="'builtin-chat'"):
        Engine(llama, disabled_plugins="builtin-chat", chat_template=tmp_path / "mine.jinja")


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "tokenizer.json"), ("llama", "chat_template.jinja"), ("bert", "modules.json")],
)
def test_a_damaged_file_is_the_models_fault_and_not_a_plugins(tmp_path, family, name):
    (make_checkpoint(tmp_path, family) / name).write_bytes(b"\xff")
    with pytest.raises(ModelError, match=name):
        Engine(tmp_path)


def test_without_the_built_in_models_the_error_names_their_plugin(llama):
    with pytest.raises(SettingsError, match=r"'builtin-models'.*disabled_plugins"):
        Engine(llama, disabled_plugins="builtin-models")
