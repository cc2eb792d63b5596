"""Splits a reply into reasoning, content and tool calls, as its `ReplyFormat` describes them."""
