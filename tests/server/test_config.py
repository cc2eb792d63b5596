"""Config files, their merge with flags, and files of keys. No server starts."""

from pathlib import Path

import pytest

from bedplate import SettingsError
from bedplate.cli import EngineFlags
from bedplate_server.config.merge import combine, configure
from bedplate_server.config.options import ServerOptions
from bedplate_server.web.keys import digest, read_keys

TOML = """\
port = 9000
idle-sleep = 60
log_requests = "off"
[settings]
max_model_len = 512
[options]
cpu.threads = 2
[[models]]
model = "./chat"
names = ["chat", "gpt-4o"]
settings = { max-model-len = 128, revision = "0123" }
adapters = { sql = "./sql" }
[[models]]
model = "acme/embedder"
idle_sleep = 5
"""
YAML = """\
port: 9000
idle-sleep: 60
log_requests: off
settings:
  max_model_len: 512
options:
  cpu.threads: !!int 2
models:
  - model: ./chat
    names: [chat, gpt-4o]
    settings: {max-model-len: 128, revision: 0123}
    adapters: {sql: ./sql}
  - model: acme/embedder
    idle_sleep: 5
    settings:
"""
BOTH = pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a.yaml", YAML)], ids="ty")


def read(tmp_path, name, text, sources=(), typed=None, **settings):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    flags = EngineFlags(settings=settings, options={})
    return configure(sources, (), tmp_path / name, typed or {}, flags)


@BOTH
@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_both_formats_mean_the_same_however_they_are_saved(tmp_path, name, text, save):
    options, (chat, embedder) = read(tmp_path, name, save(text))
    assert (options.port, options.log_requests) == (9000, "off")
    assert (chat.source, chat.names) == (str(tmp_path / "chat"), ["chat", "gpt-4o"])
    assert combine(chat.own, chat.shared) == EngineFlags(
        settings={"max_model_len": 128, "revision": "0123"},
        options={"cpu.threads": 2},
        adapters={"sql": str(tmp_path / "sql")},
    )
    assert (embedder.source, embedder.names) == ("acme/embedder", ["acme/embedder"])
    assert embedder.shared.settings == {"max_model_len": 512}
    assert (chat.idle_sleep_s, embedder.idle_sleep_s) == (60, 5)


@BOTH
def test_flags_beat_the_file_which_beats_variables(tmp_path, monkeypatch, name, text):
    monkeypatch.setenv("BEDPLATE_MAX_MODEL_LEN", "7")
    monkeypatch.setenv("BEDPLATE_SEED", "7")
    _, (_, embedder) = read(tmp_path, name, text)
    assert embedder.shared.settings == {"max_model_len": 512, "seed": "7"}
    options, entries = read(
        tmp_path, name, text, (), {"port": 1, "idle_sleep": 2}, max_model_len="9"
    )
    assert options.port == 1
    for each in entries:
        assert (combine(each.own, each.shared).settings["max_model_len"], each.idle_sleep_s) == (
            "9",
            2,
        )
    _, [chosen] = read(tmp_path, name, text, ["gpt-4o"])
    assert chosen.own.settings["max_model_len"] == 128


@BOTH
@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("port", "prot", "Did you mean 'port'"),
        ("names", "name", "Did you mean 'names'"),
        ("max-model-len", "max-model-length", "Did you mean 'max_model_len'"),
        ("idle_sleep", "dtype", "belongs under `settings`"),
        ("max_model_len", "max_queue", "belongs at the top"),
        ("9000", "90000", "Invalid port=.*65535"),
        ("128", "0", "Invalid max_model_len"),
    ],
)
def test_a_mistake_gets_its_line_and_the_nearest_name(tmp_path, name, text, right, wrong, words):
    line = text[: text.index(right)].count("\n") + 2
    with pytest.raises(SettingsError, match=f"{name}, line {line}: .*{words}"):
        read(tmp_path, name, f"# not {wrong}\n" + text.replace(right, wrong, 1))


MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)
)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.yaml", "port: 1\nport: 2", "line 2 .* unique"),
        ("a.yaml", "models: [a, a]", "Two models or adapters are called 'a'"),
        ("a.yaml", "models: [{names: a}]", "Model 1 lacks the key 'model'"),
        ("a.yaml", "a: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a.yaml", "", "has no keys"),
        ("a.yaml", "models: [a]\napi-key: #abc", "line 2: api_key is empty"),
        ("a.yaml", "api_keys_file:", "api_keys_file is empty"),
        ("a.yaml", "ssl_certfile:", "ssl_certfile is empty"),
        ("a.yaml", "lazy: !!bool maybe", "line 1 .* does not suit"),
        ("a.yaml", "port: !!timestamp x", "line 1 .* does not suit"),
        ("a.yaml", "api_key: *secret", r"undefined alias\.$"),
        ("a.yaml", "api_key: !secret", r"for the tag\.$"),
        ("a.yaml", "api_key: !sec!ret", r"tag handle\.$"),
        ("a.yaml", "[" * 5000, "nested too deeply"),
        ("a.yaml", MERGES, "Unknown key"),
        ("a.toml", "a = " + "[" * 5000, "nested too deeply"),
        ("a.toml", "port = 1\nhost = localhost", "not valid TOML.*line 2"),
        ("a.toml", "api_key = 314159", r"Invalid api_key: "),
        ("a.toml", "port = 1", "no model to serve"),
        ("a.toml", "#" * 70_000, "over 65,536"),
        ("a.toml", "port = 1".encode("utf-16"), "not UTF-8"),
        ("a.yaml", "# \xa0\nport:\xa01", "line 2 has a no-break space"),
        ("a.ini", "", "for its format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, words):
    with pytest.raises(SettingsError, match=words):
        read(tmp_path, name, text)


def test_an_option_that_is_a_path_starts_from_the_files_folder(tmp_path):
    text = "models: [a]\noptions: {draft: {model: ./small, tokens: }, acme.name: a/b}"
    _, [entry] = read(tmp_path, "a.yaml", text)
    assert entry.own.options == {"draft.model": str(tmp_path / "small"), "acme.name": "a/b"}


def test_a_missing_folder_never_becomes_a_name_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, [entry] = read(Path(), "a.yaml", "models: [./acme/chat]")
    assert entry.source == str(tmp_path / "acme" / "chat")


def test_a_home_of_nobody_is_a_missing_file():
    with pytest.raises(SettingsError, match="Cannot read the file of keys"):
        read_keys(ServerOptions(api_keys_file="~no-such-user/keys"))
    with pytest.raises(SettingsError, match="Cannot read the config"):
        configure((), (), Path("~no-such-user/a.toml"), {}, combine())


def keys_in(tmp_path, text, **options):
    (tmp_path / "keys").write_bytes(text.encode())
    return read_keys(ServerOptions(api_keys_file=tmp_path / "keys", **options))


def test_a_file_of_keys_may_have_comments_and_windows_line_ends(tmp_path):
    keys = keys_in(tmp_path, "\ufeff# Search\r\n sk-a#1= \r\n\r\nsk-b  # billing\r\n")
    assert {key: each.origin for key, each in keys.items()} == {
        digest(b"sk-a#1="): "line 2",
        digest(b"sk-b"): "line 4",
    }


@pytest.mark.parametrize("text", ["", "# none", "sk-1 search", "sk-1,sk-2", '"sk-1"', "sk-1\u200b"])
def test_a_doubtful_file_of_keys_opens_nothing_and_is_not_shown(tmp_path, text):
    with pytest.raises(SettingsError, match=r"no key|line 1 is not one key") as refusal:
        keys_in(tmp_path, text)
    assert "sk-1" not in str(refusal.value)


def test_the_admin_routes_need_a_key_of_their_own(tmp_path):
    with pytest.raises(SettingsError, match="cannot use the admin routes"):
        keys_in(tmp_path, "sk-1", enable_admin=True)
