"""The `builtin-chat` plugin: renders chats with Jinja templates, and parses the replies.

`prompt/` turns a conversation into token ids, `reply/` splits a reply into its parts, and
`formats` describes each family of models to both.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from bedplate.plugin import Config, Manifest, ReplyFormat, hookimpl
from bedplate.plugin.experimental import Chat, LoadedTokenizer

manifest = Manifest(contract=1)

# Workers load this module too, so the hooks import the rest.


@hookimpl(trylast=True)
def bedplate_reply_formats() -> Sequence[ReplyFormat]:
    from bedplate.builtin.chat.formats import FORMATS

    return FORMATS


@hookimpl(trylast=True)
def bedplate_chat(
    config: Config, folder: Path, tokenizer: LoadedTokenizer, formats: Sequence[ReplyFormat]
) -> Chat:
    from bedplate.builtin.chat.template_chat import TemplateChat

    return TemplateChat(folder, tokenizer, formats, config.settings.chat_template)
