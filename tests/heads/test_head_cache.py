"""Whatever has happened to a request, a head's logits are those of a computation from scratch."""

from itertools import cycle

import pytest

from specstep import LlmRequest, SamplingParams, ScheduledRequests, SpecstepError
from support.heads import FEW_TOKENS, assert_drafts_follow, head_executor
from support.native import random_tokens

pytestmark = pytest.mark.filterwarnings("ignore:the target has kept")


def request(request_id, prompt, max_tokens=12, **options):
    params = SamplingParams(max_tokens=max_tokens, allowed_token_ids=FEW_TOKENS, **options)
    return LlmRequest(request_id, prompt, params, cache_salt="")


def test_each_draft_of_a_batch_with_prompts_in_chunks(head):
    requests = [request(i, random_tokens(n, i), temperature=2) for i, n in enumerate((1, 16, 21))]
    executor = head_executor(head, max_num_tokens=7)
    assert assert_drafts_follow(head.reference, executor, requests, every=2) > 4
    assert 0 < sum(each.speculation.accepted for each in requests) < 30
    assert all(engine.cache_usage == 0 for engine in executor.engines)


def test_after_steps_that_do_not_draft(head):
    executor, lengths = head_executor(head), cycle([2, *[0] * 19, 2, 0])

    def set_length():
        executor.drafter.max_draft_len = next(lengths)

    requests = [request(0, random_tokens(5), 50)]
    assert assert_drafts_follow(head.reference, executor, requests, between_steps=set_length) > 2


def test_after_preemption(head):
    executor = head_executor(head, draft_len=2, kv_cache_tokens=80)
    requests = [request(i, random_tokens(14, i), 24, temperature=2) for i in range(3)]
    assert assert_drafts_follow(head.reference, executor, requests, every=4) > 4
    assert executor.stats.preemptions


@pytest.mark.parametrize("first_drafts", [0, 3])
def test_a_prefix_hit_covers_the_head_also_where_prompts_part_just_after_it(head, first_drafts):
    executor, shared = head_executor(head), random_tokens(16)
    first = request(0, [*shared, 7], 18, draft_len=first_drafts)
    assert_drafts_follow(head.reference, executor, [first], every=99)
    prompts = [[*shared, 8], [*shared, 7], [*first.tokens[:32], 9], [*first.tokens[:32], 11]]
    later = [request(i, prompt, 4) for i, prompt in enumerate(prompts, 1)]
    before = executor.stats.prompt_tokens
    assert assert_drafts_follow(head.reference, executor, later) >= len(later)
    assert executor.stats.prompt_tokens - before == len(later)
    assert (
        executor.stats.prefix_queries - executor.stats.prefix_hits == executor.stats.prompt_tokens
    )
    assert executor.stats.drafted_by_source.keys() == {"head"}


def test_requests_that_run_the_same_text_side_by_side(head):
    requests = [request(i, random_tokens(14), 24, draft_len=1 + 2 * i) for i in range(2)]
    assert assert_drafts_follow(head.reference, head_executor(head), requests, every=3) > 3


def test_a_loop_that_does_not_show_the_head_its_passes_is_told_so(heads):
    executor, one = head_executor(heads("eagle3")), request(0, [1, 2, 3])
    target, sampler, drafter = executor.engine, executor.sampler, executor.drafter
    scheduled = ScheduledRequests([one])
    logits = target.forward(scheduled.feeds())
    state = sampler.sample_async(scheduled, logits)
    with pytest.raises(SpecstepError, match=r"feeds\(drafter.hidden_layers\)"):
        drafter.observe(scheduled, logits, state)
    sampler.update_requests(state)
    with pytest.raises(SpecstepError, match=r"call drafter\.observe"):
        drafter.prepare_draft_tokens(ScheduledRequests([], [one]))
