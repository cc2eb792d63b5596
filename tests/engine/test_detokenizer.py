from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bedplate.engine.tokenizer import Detokenizer
from support.text import load_tokenizer


@pytest.fixture(scope="module")
def tokenizer(text_folder):
    return load_tokenizer(text_folder)


def pieces(tokenizer, prompt, token_ids, skip=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=skip)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([" ", "  ", "\n", "hi", " hi", "🦉", "é", "語", "\ufffd", "."])))
def test_the_pieces_are_what_the_tokens_add_to_the_prompt(tokenizer, words):
    prompt = tokenizer.encode("hi", add_special_tokens=True)
    token_ids = tokenizer.encode("".join(words), add_special_tokens=False)
    whole = tokenizer.decode(prompt + token_ids, skip_special_tokens=True)
    assert "hi" + "".join(pieces(tokenizer, prompt, token_ids)) == whole


def test_a_character_is_sent_whole_and_at_once(tokenizer):
    token_ids = tokenizer.encode("a🦉🦉🦉", add_special_tokens=False)
    sent = pieces(tokenizer, [300], token_ids[1:])
    assert [piece for piece in sent if piece] == ["🦉"] * 3
    assert sent[-2:] == ["🦉", ""]
    assert "".join(pieces(tokenizer, [300], token_ids[1:-1])) == "🦉🦉\ufffd"


def test_any_ids_give_the_text_that_the_library_gives(smollm_folder):
    tokenizer, random = load_tokenizer(smollm_folder), Random(0)
    # Special tokens, single bytes, words, and the padding of a larger embedding.
    choices = [*range(260), *range(20_000, 20_050), 49_200]
    for skip in (True, False) * 150:
        token_ids = random.choices(choices, k=12)
        expected = tokenizer.decode(token_ids, skip_special_tokens=skip)
        assert "".join(pieces(tokenizer, [300], token_ids, skip)) == expected


def test_a_marked_space_is_dropped_only_at_the_start_of_the_text(llama2_folder):
    tokenizer = load_tokenizer(llama2_folder)
    bos, hi = tokenizer.encode("hi", add_special_tokens=True)
    assert pieces(tokenizer, [bos], [hi, hi]) == ["hi", " hi", ""]
    assert pieces(tokenizer, [bos, hi, bos], [hi, bos, hi]) == [" hi", "", " hi", ""]
