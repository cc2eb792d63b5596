"""The tokenizer, chat and pooling come from plugins, which others can replace."""

import threading

import numpy as np
import pytest
import tokenizers

from bedplate import (
    ChatPrompt,
    Engine,
    ModelError,
    PluginError,
    RequestError,
    SamplingParams,
    SettingsError,
)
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


def test_the_built_in_plugins_come_after_another_that_asks_to_be_last(llama):
    class Modest:
        @hookimpl(trylast=True)
        def bedplate_tokenizer(self):
            return Words().bedplate_tokenizer()

    with Engine(llama, plugins=[Modest()]) as engine:
        assert engine.tokenize("Hi") == [1]


def test_a_fault_in_a_built_in_plugin_fails_only_that_load(llama, monkeypatch):
    with Engine(llama) as engine:
        with monkeypatch.context() as patch:
            patch.setattr("bedplate.builtin.chat.template_chat.TemplateChat", lambda *_: 1 / 0)
            with pytest.raises(PluginError, match=r"builtin-chat.*ZeroDivisionError"):
                engine.load(llama)
        engine.load(llama)
        assert len(engine.chat(HI, SHORT)[0].token_ids) == 2


def test_odd_templates_are_refused_by_name(llama, tmp_path):
    (tmp_path / "stray.jinja").write_text("{{ messages }}{% break %}")
    with pytest.raises(SettingsError, match=r"stray\.jinja is broken: 'break' outside loop"):
        Engine(llama, chat_template=tmp_path / "stray.jinja")
    with pytest.raises(SettingsError, match=r"~nobody-here/t\.jinja cannot be read"):
        Engine(llama, chat_template="~nobody-here/t.jinja")


def test_pooling_stays_in_the_driver_and_need_not_be_picklable(tmp_path):
    class Locking:
        @hookimpl
        def bedplate_pooling(self):
            lock = threading.Lock()
            return PoolingConfig(pool=lambda states, first: np.float32([lock.locked()]))

    with Engine(make_checkpoint(tmp_path, "bert"), plugins=[Locking()], executor="mp") as engine:
        assert engine.embed([5, 6, 7]).tolist() == [[0]]
