"""The traps of a loop that someone else writes."""

import pytest
import torch

from specstep import (
    LLM,
    Drafter,
    LlmRequest,
    ModelDrafter,
    RequestError,
    SamplingParams,
    ScheduledRequests,
)
from support.checkpoints import table_checkpoint
from support.engines import TableEngine, counting_table
from support.sampler_loop import (
    Letters,
    constant,
    copies,
    frequencies,
    make_request,
    make_sampler,
    step,
    verify,
)

P, Q = [0.5, 0.3, 0.2], [0.7, 0.2, 0.1]


def run_step(sampler, target, drafter, request):
    scheduled = ScheduledRequests(generation_requests=[request])
    if drafter:
        drafter.prepare_draft_tokens(scheduled)
    verify(sampler, [request], target.forward([request.feed()]))
    target.truncate(request.request_id, len(request.tokens) - 1)


@pytest.mark.parametrize("verification", ["rejection", "block"])
def test_new_drafts_never_meet_the_last_steps_logits(verification):
    sampler, requests = make_sampler(verification), copies(6000, temperature=1)
    step(sampler, requests, constant(P), constant(Q), k=1)
    starts = [len(request.tokens) for request in requests]
    for request in requests:
        request.py_draft_tokens = [1]
    verify(sampler, requests, constant(P)[[0] * 2 * len(requests)])
    tokens = [request.tokens[start] for request, start in zip(requests, starts, strict=True)]
    assert frequencies(tokens, 3) == pytest.approx(P, abs=0.02)


@pytest.mark.parametrize("in_place", [False, True])
def test_drafts_that_replace_drawn_ones_within_a_step_leave_the_target_exact(in_place):
    sampler, requests = make_sampler(), copies(6000, temperature=1)
    drafter = ModelDrafter(TableEngine(constant(Q)), sampler, 1)
    drafter.prepare_draft_tokens(ScheduledRequests(generation_requests=requests))
    for request in requests:
        if in_place:
            request.py_draft_tokens[0] = 0
        else:
            request.py_draft_tokens = [0]
    verify(sampler, requests, constant(P)[[0] * 2 * len(requests)])
    tokens = [request.tokens[1] for request in requests]
    assert frequencies(tokens, 3) == pytest.approx(P, abs=0.02)


def test_drafts_may_be_written_in_place_over_used_ones():
    sampler, target, request = make_sampler(), TableEngine(counting_table(32)), make_request()
    for _ in range(3):
        request.py_draft_tokens.clear()
        request.py_draft_tokens.append(request.tokens[-1] + 1)
        run_step(sampler, target, None, request)
    assert request.output_token_ids == [1, 2, 3, 4, 5, 6]


def test_a_step_without_drafting_verifies_no_old_drafts():
    sampler, target, request = make_sampler(), TableEngine(counting_table(32)), make_request()
    run_step(sampler, target, ModelDrafter(TableEngine(counting_table(32)), sampler, 3), request)
    assert request.py_draft_tokens == [1, 2, 3] and len(request.py_draft_logits) == 3
    run_step(sampler, target, None, request)
    assert request.output_token_ids == [1, 2, 3, 4, 5] and request.speculation.drafted == 3


def test_a_drafters_likeliest_tokens_with_its_logits_leave_the_target_exact(tmp_path):
    class Likeliest(Drafter):
        def prepare_draft_tokens(self, scheduled):
            for request in scheduled.generation_requests:
                request.py_draft_tokens, request.py_draft_logits = [0, 0], constant(Q)[:2]

    target = table_checkpoint(tmp_path, constant(P))
    with LLM(target, draft=Likeliest(), draft_len=2, random_seed=0) as llm:
        [result] = llm.generate([0], SamplingParams(temperature=1, max_tokens=100, n=64))
    tokens = [token for output in result.outputs for token in output.token_ids]
    assert frequencies(tokens, 3) == pytest.approx(P, abs=0.02)
    assert result.speculation.accepted > 0


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_target_probs_are_their_own_steps_however_late_they_are_read(mode):
    with mode():
        request, logits = make_request(temperature=1), constant(P)[:1].clone()
        verify(make_sampler(), [request], logits)
        logits.copy_(constant(Q)[:1])
        assert request.py_target_probs[0].tolist() == pytest.approx(P)


def test_a_request_for_several_samples_says_how_to_make_them():
    with pytest.raises(RequestError, match="one for each sample, with its sample_index"):
        LlmRequest(0, [1], SamplingParams(n=3))


@pytest.mark.parametrize("width", [6, 8, 12])
def test_a_draft_may_be_padded_to_any_width(width):
    sampler, target = make_sampler(), TableEngine(counting_table(8))
    drafter = ModelDrafter(TableEngine(counting_table(width)), sampler, 3)
    request = make_request(temperature=1, max_tokens=20)
    run_step(sampler, target, None, request)
    while not request.is_finished:
        run_step(sampler, target, drafter, request)
    assert request.output_token_ids == [token % 8 for token in range(1, 21)]
    assert request.speculation.accepted > 5


def test_a_request_ends_at_its_tokenizers_eos_by_default():
    tokenizer, sampler, target = Letters(), make_sampler(), TableEngine(counting_table(8))
    tokenizer.eos_token_id = 3
    request = LlmRequest(0, [0], SamplingParams(max_tokens=7), tokenizer=tokenizer)
    while not request.is_finished:
        run_step(sampler, target, None, request)
    assert (request.text, request.finish_reason) == ("bc", "stop")


def test_an_id_that_is_used_again_starts_with_an_empty_draft_cache():
    sampler, draft = make_sampler(), TableEngine(counting_table(32))
    drafter = ModelDrafter(draft, sampler, 3)
    for prompt in ([1, 2, 3], [9, 8, 7, 6, 5, 4]):
        request = make_request(prompt)
        run_step(sampler, TableEngine(counting_table(32)), drafter, request)
        assert draft.cached[0][: len(prompt)] == prompt
