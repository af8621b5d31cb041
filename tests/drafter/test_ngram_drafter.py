import random

import pytest

from specstep import LLM, LlmRequest, NGramDrafter, SamplingParams, ScheduledRequests
from specstep.drafter.suffix_automaton import SuffixAutomaton
from support.checkpoints import table_checkpoint
from support.engines import FunctionDrafter, TableEngine, counting_table, make_sampler


def draft(drafter, request):
    drafter.prepare_draft_tokens(ScheduledRequests(generation_requests=[request]))
    assert request.py_draft_logits is None
    return request.py_draft_tokens


def test_the_automaton_finds_the_longest_repeated_suffix():
    rng = random.Random(0)
    for _ in range(30):
        text, automaton = "", SuffixAutomaton()
        for letter in rng.choices("abc", k=60):
            text += letter
            automaton.append(ord(letter))
            longest = max(n for n in range(len(text)) if text[len(text) - n :] in text[:-1])
            length, end = automaton.repeat
            assert length == longest
            assert end < len(text) and text[end - length : end] == text[len(text) - length :]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 7, 8, 9, 0, 3, 4, 2, 3, 5, 1, 2, 3], [7, 8, 9, 0]),
        ([5, 1, 2, 1, 2], [1, 2, 1, 2]),
        ([1, 2, 3], []),
    ],
)
def test_it_copies_what_followed_the_longest_match(tokens, expected):
    assert draft(NGramDrafter(4), LlmRequest(0, tokens)) == expected


PREDICTION = list(range(100, 200))
EDITS = {
    "unchanged": PREDICTION,
    "replaced": [*PREDICTION[:40], 7, 8, *PREDICTION[42:]],
    "inserted": [*PREDICTION[:40], 7, 8, *PREDICTION[40:]],
    "deleted": PREDICTION[:10] + PREDICTION[70:],
    "moved": PREDICTION[50:] + PREDICTION[:50],
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_prediction_is_found_again_within_a_few_tokens_of_an_edit(edit):
    drafter, request = NGramDrafter(1), LlmRequest(0, [0], SamplingParams(prediction=PREDICTION))
    misses = 0
    for token in EDITS[edit]:
        misses += draft(drafter, request) != [token]
        request.tokens.append(token)
    assert misses <= (0 if edit == "unchanged" else 4)


def test_a_prediction_keeps_its_place_among_repeated_lines():
    prediction = [token for line in range(20) for token in (1, 2, 3, 4, 10 + line)]
    drafter, request = NGramDrafter(3), LlmRequest(0, [0], SamplingParams(prediction=prediction))
    request.tokens += [*prediction[:54], 99, 1, 2, 3, 4]
    assert draft(drafter, request) == [21, 1, 2]


def test_an_ngram_drafter_given_to_llm_drafts_under_auto(tmp_path):
    with LLM(
        table_checkpoint(tmp_path, counting_table(5)), draft=NGramDrafter(4), random_seed=0
    ) as llm:
        [result] = llm.generate([0], SamplingParams(max_tokens=60))
    assert result.speculation.accepted > 35


def test_a_users_drafter_may_have_any_attributes(tmp_path):
    drafter = FunctionDrafter(lambda request: [(request.tokens[-1] + 1) % 5])
    drafter.lookahead = 3
    with LLM(table_checkpoint(tmp_path, counting_table(5)), draft=drafter, random_seed=0) as llm:
        assert llm.generate([0], SamplingParams(max_tokens=9))[0].speculation.accepted


def test_copies_in_an_own_loop_stay_within_the_context_limit():
    target, sampler = TableEngine(counting_table(5), max_seq_len=24), make_sampler(max_seq_len=24)
    request, drafter = LlmRequest(0, [0]), NGramDrafter(16)
    scheduled = ScheduledRequests(generation_requests=[request])
    while not request.is_finished:
        drafter.prepare_draft_tokens(scheduled)
        sampler.agree_on_drafts(scheduled)
        sampler.update_requests(sampler.sample_async(scheduled, target.forward(scheduled.feeds())))
        target.truncate(0, len(request.tokens) - 1)
    assert (len(request.tokens), request.finish_reason) == (24, "length")
