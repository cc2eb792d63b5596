from random import Random

import pytest

from bedplate.builtin.ngram import NgramDrafter, NgramOptions

ALONE = 0.25
"""The least chance that pays for a sequence that runs by itself."""


def drafter(**options):
    return NgramDrafter(NgramOptions(**options))


def replay(drafter, prompt, output, min_chance=ALONE):
    """Return how many tokens each step drafts, and how many of them it keeps."""
    steps, news = [], prompt
    while output:
        draft = drafter.propose(news, 100, min_chance)
        kept = next(
            (i for i, token in enumerate(draft) if output[i : i + 1] != [token]), len(draft)
        )
        steps.append((len(draft), kept))
        news, output = output[: kept + 1], output[kept + 1 :]
    return steps


def test_the_longest_match_wins_and_then_the_latest():
    assert drafter().propose([1, 2, 10, 1, 2, 20, 2, 30, 1, 2], 2, 0) == [20, 2]


def test_the_options_bound_the_match_and_the_draft():
    tokens = [1, 2, 10, 11, 12, 2, 20, 1, 2]
    assert drafter(max_draft=2).propose(tokens, 9, 0) == [10, 11]
    assert drafter(max_match=1).propose(tokens, 1, 0) == [20]
    assert drafter(min_match=3).propose(tokens, 1, 0) == []


def test_a_copy_goes_on_into_itself():
    assert drafter().propose([9, 1, 2, 1, 2], 5, 0) == [1, 2, 1, 2, 1]


def test_a_copy_stays_with_its_place_though_a_later_one_matches():
    ours = drafter()
    assert ours.propose([7, 8, 1, 2, 3, 10, 1, 2, 3, 20, 7, 8], 3, 0) == [1, 2, 3]
    assert ours.propose([1, 2, 3], 1, 0) == [10]


def test_generated_tokens_are_found_too():
    ours = drafter()
    assert [ours.propose([token], 1, 0) for token in (5, 6, 7, 6)] == [[], [], [], [7]]


def test_a_copy_takes_few_steps_and_shorter_drafts_in_a_batch():
    text = list(range(300))
    alone, crowded = (replay(drafter(), text + text[:3], text[3:], each) for each in (ALONE, 0.45))
    assert len(alone) < 30
    assert max(count for count, _ in alone) == NgramOptions().max_draft
    assert 0 < crowded[0][0] < alone[0][0]


def test_it_backs_off_where_matches_mislead_and_comes_back_for_a_copy():
    noise = Random(0).choices(range(12), k=3000)
    ours = drafter()
    steps = replay(ours, noise[:2000], noise[2000:])
    assert sum(count for count, _ in steps[:20]) > 10
    assert sum(count for count, _ in steps[200:]) < 0.05 * len(steps[200:])
    assert len(replay(ours, noise[-1:], noise[500:900])) < 100


@pytest.mark.parametrize("options", [{}, {"min_match": 2, "max_match": 5}])
def test_a_step_does_no_more_work_as_the_sequence_grows(options):
    uses = []

    class Token(int):
        def __hash__(self):
            uses.append(self)
            return int(self)

        def __eq__(self, other):
            uses.append(self)
            return int(self) == int(other)

    tokens = [Token(token) for token in Random(0).choices(range(50), k=5100)]
    ours = drafter(**options)
    ours.propose(tokens[:5000], 8, 0)
    uses.clear()
    for token in tokens[5000:]:
        ours.propose([token], 8, 0)
    assert 100 < len(uses) < 100 * 60
