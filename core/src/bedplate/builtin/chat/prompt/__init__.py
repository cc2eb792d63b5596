"""Turns a conversation into token ids, in which only the chat template writes structure."""
