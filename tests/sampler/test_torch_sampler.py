import dataclasses
import gc
import math
import weakref

import pytest
import torch

from specstep import LlmRequest, SamplingParams, ScheduledRequests
from specstep.sampler import TorchSampler
from support.sampler_loop import (
    constant,
    copies,
    generate,
    make_request,
    make_sampler,
    step,
    verify,
)

RULES = ["rejection", "block", "coupled"]


def with_drafts(drafts, logits=None, **options):
    request = make_request(**options)
    request.py_draft_tokens, request.py_draft_logits = drafts, logits
    return request


def test_there_is_one_generator_on_the_logits_device(device):
    sampler = make_sampler()
    step(sampler, copies(1, temperature=1), constant((0.5, 0.5), device))
    generator = sampler.get_generator(device)
    assert generator is sampler.get_generator(device.type)
    assert (generator.device.type, generator.initial_seed()) == (device.type, 42)
    with pytest.raises(ValueError, match="generator"):
        sampler.get_generator("meta")


@pytest.mark.parametrize("verification", RULES)
def test_the_global_seed_alone_decides_unseeded_output(device, verification):
    target, draft = torch.randn(2, 6, 6, device=device)

    def run(sampler):
        torch.rand(3, device=device)
        return generate(sampler, copies(3, temperature=1, max_tokens=12), target, draft, k=2)

    sampler = make_sampler(verification, random_seed=5)
    first = run(sampler)
    assert first[0] != first[1]
    assert first == run(make_sampler(verification, random_seed=5)) != run(sampler)
    sampler.set_global_seed(5)
    assert run(sampler) == first


@pytest.mark.parametrize("verification", RULES)
def test_seeded_and_unseeded_requests_leave_each_other_alone(device, verification):
    target, draft = torch.randn(2, 6, 6, device=device)

    def run(*seeds):
        requests = [make_request(temperature=1, max_tokens=16, seed=seed) for seed in seeds]
        return generate(make_sampler(verification), requests, target, draft, k=2)

    eight, unseeded, seven = run(8, None, 7)
    assert [seven] == run(7) != [eight]
    assert [unseeded] == run(None)


def test_seeded_and_greedy_requests_do_not_touch_the_generator(device):
    sampler, model = make_sampler(), constant((0.5, 0.5), device)
    before = sampler.get_generator(device).get_state()
    step(sampler, [make_request(), make_request(temperature=1, seed=1)], model, model, k=2)
    assert torch.equal(sampler.get_generator(device).get_state(), before)


def test_a_seeded_text_resumes_from_its_own_prefix_and_differs_by_sample(device):
    model, params = (
        constant([0.25] * 4, device),
        SamplingParams(temperature=1, seed=3, max_tokens=20),
    )
    requests = [LlmRequest(i, [0], params, sample_index=i) for i in range(2)]
    first, second = generate(make_sampler(), requests, model)
    [resumed] = generate(make_sampler(), [LlmRequest(0, [0, *first[:7]], params)], model, model, 3)
    assert resumed[:13] == first[7:]
    assert first != second


@pytest.mark.parametrize("verification", RULES)
def test_ragged_drafts_are_not_padded_with_real_tokens(device, verification):
    requests = [with_drafts(d, temperature=1) for d in ([0, 2, 0], [2], []) for _ in range(100)]
    logits = constant((0.5, 0, 0.5), device)[:1].expand(705, 3)
    verify(make_sampler(verification), requests, logits)
    lengths = torch.tensor([request.num_output_tokens for request in requests]).view(3, 100)
    assert lengths.amax(dim=1).tolist() == [4, 2, 1]
    assert {token for request in requests for token in request.tokens} == {0, 2}


@pytest.mark.parametrize("verification", RULES)
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("row", range(3))
def test_a_target_row_that_is_not_finite_ends_only_its_request(device, verification, value, row):
    requests = [with_drafts([1, 1], temperature=1, logprobs=1) for _ in range(2)]
    logits = constant((0, 1.0, 0), device).repeat(2, 1)
    logits[row, 2] = value
    verify(make_sampler(verification), requests, logits)
    assert [request.output_token_ids for request in requests] == [[1] * row, [1] * 3]
    assert [request.finish_reason for request in requests] == ["error", None]
    assert "NaN or +inf" in requests[0].error


@pytest.mark.parametrize("verification", RULES)
def test_a_nan_draft_row_costs_only_the_draft(device, verification):
    request, draft = make_request(temperature=1, max_tokens=3), constant([math.nan] * 3, device)
    outputs = generate(
        make_sampler(verification), [request], constant((0, 1.0, 0), device), draft, 2
    )
    assert outputs == [[1, 1, 1]]


def test_confidence_is_the_top_probability(device):
    requests = [make_request(), make_request(top_k=2), make_request(allowed_token_ids=[9])]
    logits, drafts = constant((0.3, 0.5, 0.2), device), torch.empty(3, 0, device=device).long()
    tokens, confidence = make_sampler().sample_drafts(requests, logits, drafts, drawn=False)
    assert tokens.tolist() == [1, 1, 0]
    assert confidence.tolist() == pytest.approx([0.5, 0.625, 0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_logits_of_any_type_and_layout_give_the_same_tokens_and_are_not_changed(device, dtype):
    rows = torch.randn(9, 20, device=device).bfloat16().half().float()

    def run(logits):
        options = ({"top_p": 0.9}, {"temperature": 1, "presence_penalty": 1})
        drafts = (logits[6:8], rows[7:9])
        requests = [with_drafts([3, 4], q, **own) for q, own in zip(drafts, options, strict=True)]
        verify(make_sampler(), requests, logits)
        assert torch.equal(logits.float(), rows)
        return [(request.tokens, request.py_target_probs.tolist()) for request in requests]

    assert run(rows.to(dtype).T.contiguous().T.requires_grad_()) == run(rows.clone())


@pytest.mark.parametrize("draft", [(0.9, 0.1), (0.1, 0.9)])
def test_every_token_reports_the_targets_logprobs(device, draft):
    request = make_request(logprobs=2, max_tokens=7)
    generate(make_sampler(), [request], constant((0.6, 0.4), device), constant(draft, device), k=2)
    seen = [
        {token: (round(score.logprob, 3), score.rank) for token, score in entry.items()}
        for entry in request.py_result.logprobs
    ]
    assert seen == [{0: (-0.511, 1), 1: (-0.916, 2)}] * 7


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("raw", {0: -0.511, 1: -1.204, 2: -2.303}), ("processed", {0: -0.223, 1: -1.609})],
)
def test_logprobs_are_raw_unless_processed_ones_are_asked_for(device, mode, expected):
    model = constant((0.6, 0.3, 0.1), device)
    request = make_request(temperature=0.5, top_k=2, logprobs=3, logprobs_mode=mode, max_tokens=6)
    generate(make_sampler(), [request], model, model, k=2)
    entries = request.py_result.logprobs
    assert [{t: round(s.logprob, 3) for t, s in entry.items()} for entry in entries] == [
        expected
    ] * 6


def test_prompt_logprobs_do_not_depend_on_chunks_or_on_running_one_again(device):
    model, prompt = torch.randn(6, 6, device=device), [3, 1, 4, 1, 5]

    def run(*chunks):
        request, other = make_request(prompt, prompt_logprobs=1), make_request(prompt)
        for chunk in chunks:
            assert not request.num_output_tokens
            request.context_chunk = other.context_chunk = chunk
            rows = [prompt[position] for position in chunk]
            verify(make_sampler(), [request, other], model[[*rows, rows[-1]]])
        assert request.output_token_ids == other.output_token_ids == [model[5].argmax().item()]
        return request.py_result.prompt_logprobs

    first, *entries = whole = run(range(5))
    assert whole == run(range(2), range(2, 3), range(1), range(1, 4), range(4, 5))
    assert first is None
    scores = [entry[token].logprob for entry, token in zip(entries, prompt[1:], strict=True)]
    assert scores == pytest.approx(model.log_softmax(1)[prompt[:-1], prompt[1:]].tolist(), abs=1e-5)


def test_nan_in_a_scored_prompt_ends_the_request(device):
    request, logits = make_request([0, 1], prompt_logprobs=0), torch.zeros(2, 2, device=device)
    logits[0, 0] = math.nan
    verify(make_sampler(), [request], logits)
    assert (request.finish_reason, request.output_token_ids) == ("error", [])


def test_a_result_is_applied_once_and_not_to_a_request_that_has_ended():
    requests = before, during, live = [with_drafts([0, 1]) for _ in range(3)]
    sampler, logits = make_sampler(), torch.eye(3).repeat(3, 1)
    before.finish("abort")
    state = sampler.sample_async(ScheduledRequests([], requests), {"logits": logits})
    during.finish("abort")
    assert sampler.process_draft_tokens(live, state) == 2
    sampler.update_requests(state)
    assert [request.output_token_ids for request in requests] == [[], [], [0, 1, 2]]
    with pytest.raises(ValueError, match="request"):
        sampler.process_draft_tokens(make_request(), state)


def test_generation_logits_are_the_raw_rows_of_the_tokens_kept():
    request, logits = with_drafts([0, 1, 2], eos=[1], presence_penalty=0.1), torch.eye(4)
    request.return_generation_logits = True
    verify(make_sampler(), [request], logits)
    assert torch.equal(request.py_result.generation_logits, logits[:2])


def test_a_finished_request_does_not_hold_the_batchs_logits():
    request, logits = make_request(temperature=1, max_tokens=1), torch.zeros(1000, 4)
    storage = weakref.ref(logits.untyped_storage())
    verify(make_sampler(), [request], logits)
    del logits
    gc.collect()
    assert storage() is None
    assert request.py_target_probs.tolist() == [[0.25] * 4]


@pytest.mark.parametrize(
    ("drafts", "draft_logits", "logits", "name"),
    [
        ([1], None, torch.zeros(1, 3), "logits"),
        ([1], None, torch.zeros(1, 2, 3), "logits"),
        ([1], None, torch.zeros(2, 0), "logits"),
        ([1], None, torch.zeros(2, 3).long(), "logits"),
        ([1], None, None, "logits"),
        ([3], None, torch.zeros(2, 3), "py_draft_tokens"),
        ([-1], None, torch.zeros(2, 3), "py_draft_tokens"),
        ([1], torch.zeros(3), torch.zeros(2, 3), "py_draft_logits"),
        ([1], torch.zeros(2, 3), torch.zeros(2, 3), "py_draft_logits"),
        ([1], torch.zeros(1, 4), torch.zeros(2, 3), "py_draft_logits"),
        ([1], torch.zeros(1, 3, device="meta"), torch.zeros(2, 3), "py_draft_logits"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(drafts, draft_logits, logits, name):
    with pytest.raises(ValueError, match=name):
        verify(make_sampler(), [with_drafts(drafts, draft_logits, temperature=1)], logits)


@pytest.mark.parametrize(
    "bad",
    [{"max_beam_width": 2}, {"max_seq_len": 0}, {"verification": "x"}, {"random_seed": 2**64}],
)
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        dataclasses.replace(TorchSampler.Args(max_seq_len=8), **bad)


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu_before_update_requests():
    sampler, logits = make_sampler("auto"), torch.randn(2, 100, device="cuda")
    options = {"top_p": 0.9, "logprobs": 2, "repetition_penalty": 1.2, "bad_words": ["ab"]}
    for mode in ("default", "error"):  # The first round compiles and checks the kernels.
        request = make_request(eos=[1], min_tokens=2, logit_bias={3: 1}, **options)
        drafts = logits.new_empty(1, 0, dtype=torch.int64)
        torch.cuda.set_sync_debug_mode(mode)
        try:
            request.py_draft_tokens = sampler.sample_drafts([request], logits[:1], drafts).tokens
            request.py_draft_logits = logits[:1]
            state = sampler.sample_async(ScheduledRequests([], [request]), {"logits": logits})
        finally:
            torch.cuda.set_sync_debug_mode("default")
        sampler.update_requests(state)
        assert request.num_output_tokens == 2
