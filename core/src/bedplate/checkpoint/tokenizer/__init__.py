"""Builds a `tokenizers.Tokenizer` from a checkpoint's files, as transformers reads them."""
