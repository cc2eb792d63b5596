"""The store of responses: what it finds, and its bounds."""

import gc
import random
import tracemalloc

import openai
import pytest

from bedplate_server.api.responses.store import History, ResponseStore, StoredResponse
from server.responses import RESPONSES, streamed, whole
from server.serving import refusal

SHORT = {"input": "Hi", "max_output_tokens": 4}


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_response_can_be_read_until_it_is_deleted(qwen3_server, ask):
    responses = qwen3_server.client.responses
    key = qwen3_server.dialogue("Aye.")
    first = ask(qwen3_server, input=key)
    second = ask(qwen3_server, previous_response_id=first["id"], input="More")
    assert responses.retrieve(first["id"]).to_dict() == first
    assert (
        refusal(qwen3_server.http.get(f"{RESPONSES}/{first['id']}?stream=true"))["param"]
        == "stream"
    )
    responses.delete(first["id"])
    for forget in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError, match=first["id"]):
            forget(first["id"])
    _assert_unknown(qwen3_server, first)
    ask(qwen3_server, previous_response_id=second["id"], input="Still")
    assert qwen3_server.prompts(key)[-1].count("Aye.") == 2


def _assert_unknown(server, response, **fields):
    error = server.refuse(RESPONSES, previous_response_id=response["id"], **SHORT, **fields)
    assert (error["param"], error["code"]) == (
        "previous_response_id",
        "previous_response_not_found",
    )
    reference = {"type": "item_reference", "id": response["output"][0]["id"]}
    assert server.refuse(RESPONSES, input=[reference], **fields)["param"] == "input[0].id"
    for method in ("GET", "DELETE"):
        refusal(server.http.request(method, f"{RESPONSES}/{response['id']}", params=fields), 404)


def test_store_false_keeps_nothing(qwen3_server):
    _assert_unknown(qwen3_server, whole(qwen3_server, store=False, **SHORT))


def test_a_response_is_found_only_with_its_cache_salt(qwen3_server):
    response = whole(qwen3_server, cache_salt="ours", **SHORT)
    _assert_unknown(qwen3_server, response)
    _assert_unknown(qwen3_server, response, cache_salt="theirs")
    whole(qwen3_server, previous_response_id=response["id"], cache_salt="ours", **SHORT)
    qwen3_server.client.responses.retrieve(response["id"], extra_query={"cache_salt": "ours"})


def _add(store, name, earlier=None, size=1000):
    output = {f"item of {name}": b"o" * size}
    history = History(History(earlier and earlier.history, [b"i" * size]), list(output.values()))
    response = StoredResponse(str(name), None, b"b" * size, history, output)
    store.add(response)
    return response


def _kept(store, names):
    return [name for name in names if store.find(str(name), None)]


def test_the_least_recently_used_goes_first():
    store = ResponseStore(max_responses=3)
    for name in "abc":
        _add(store, name)
    store.find("a", None)
    store.find_item("item of b", None)
    _add(store, "d")
    assert _kept(store, "abcd") == ["a", "b", "d"]
    assert store.find_item("item of c", None) is None


def test_a_response_too_large_to_keep_evicts_nothing():
    store = ResponseStore(max_bytes=100_000)
    _add(store, "small")
    _add(store, "large", size=40_000)
    assert _kept(store, ["small", "large"]) == ["small"]


def test_a_chain_grows_in_step_with_its_length_and_outlives_its_first_responses():
    store, last, sizes = ResponseStore(max_responses=10), None, []
    for number in range(30_000):
        last = _add(store, number, last, size=10)
        sizes.append(store.num_bytes)
    assert sizes[-1] - sizes[-2] == sizes[100] - sizes[99]
    assert len(store.find("29999", None).history.all_items()) == 60_000
    for number in range(29_990, 30_000):
        assert store.delete(str(number), None)
    assert store.num_bytes == 0


@pytest.mark.parametrize("most_size", [10, 20_000])
def test_real_memory_stays_within_the_bound(most_size):
    """Chains fork and are deleted, and some go on from a response that is evicted meanwhile."""
    rng, store = random.Random(most_size), ResponseStore(max_bytes=500_000)
    gc.collect()
    tracemalloc.start()
    try:
        for number in range(0, 2000, 2):
            earlier = store.find(str(number - rng.randint(1, 4)), None)
            _add(store, number, size=rng.randint(1, most_size))
            store.delete(str(number - rng.randint(1, 12)), None)
            _add(store, number + 1, earlier, rng.randint(1, most_size))
            del earlier
            assert tracemalloc.get_traced_memory()[0] - 20_000 < store.num_bytes <= 500_000
    finally:
        tracemalloc.stop()
    assert store.num_bytes > 250_000
    for number in range(2000):
        store.delete(str(number), None)
    assert store.num_bytes == 0
