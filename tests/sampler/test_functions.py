import math

import pytest
import torch

from specstep.sampler import (
    get_rejected_indices,
    request_strategy,
    sample,
    sample_rejected,
    top_k_sampling_batch,
    top_p_sampling_batch,
)
from support.sampler_loop import expected_probs, frequencies, make_request

Q = torch.tensor([[1.0, 0, 0], [0.5, 0.5, 0], [0, 0, 1]])
P = torch.tensor([[1.0, 0, 0], [0.5, 0, 0.5], [1, 0, 0], [0, 1, 0]])


@pytest.mark.parametrize(
    ("options", "strategy"),
    [
        ({}, ("greedy", None)),
        ({"temperature": 0, "top_p": 0.5}, ("greedy", None)),
        ({"temperature": 0.5, "top_k": -1, "top_p": 1}, ("temperature", 0.5)),
        ({"top_k": 3}, ("top_k", 3, 1.0)),
        ({"top_p": 0.8, "temperature": 0.5}, ("top_p", 0.8, 0.5)),
        ({"top_k": 4, "top_p": 0.7}, ("top_k_top_p", 4, 0.7, 1.0)),
        ({"min_p": 0.2, "temperature": 2}, ("min_p", 0.2, 0, 1.0, 2.0)),
    ],
)
def test_a_requests_strategy_draws_from_its_distribution(device, options, strategy):
    request, logits = make_request(**options), torch.randn(8).mul(2).to(device)
    assert {request_strategy(request)} == {strategy}
    tokens, probs = sample(
        strategy, logits.expand(4000, -1), torch.Generator(device).manual_seed(0)
    )
    expected = expected_probs(logits.tolist(), request, [])
    assert probs[-1].tolist() == pytest.approx(expected, abs=1e-6)
    assert frequencies(tokens, 8) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("function", [top_k_sampling_batch, top_p_sampling_batch])
@pytest.mark.parametrize("shape", [(100,), (0, 100), (30, 100)])
def test_a_generator_repeats_the_draw_and_the_input_is_not_changed(device, function, shape):
    logits = torch.randn(shape, device=device)
    original, batch = logits.clone(), math.prod(shape[:-1])
    (tokens, probs), (again, _) = (
        function(logits, generator=torch.Generator(device).manual_seed(1)) for _ in range(2)
    )
    assert (tokens.shape, probs.shape) == ((batch,), (batch, 100))
    assert torch.equal(tokens, again)
    assert torch.equal(logits, original)


@pytest.mark.parametrize(("temperature", "kept"), [(2, 3), (1, 2), (0.25, 1), (1e-30, 1), (0, 1)])
def test_temperature_comes_before_top_p(device, temperature, kept):
    logits = torch.tensor([0.5, 0.3, 0.2], device=device).log()
    assert top_p_sampling_batch(logits, 0.76, temperature)[1].count_nonzero() == kept


def test_refused_positions_and_the_token_after_them(device):
    q, p, generator = Q.to(device), P.to(device), torch.Generator(device)
    refused = get_rejected_indices(q, p, generator, [0, 1, 2])
    assert refused.tolist() == [[1], [2]]
    assert sample_rejected(q, p, generator, refused[0]).item() == 2
    assert sample_rejected(q, p, generator, 3).item() == 1
    assert get_rejected_indices(q[:0], p[:1], generator, []).shape == (0, 1)


def test_nan_anywhere_in_a_draft_row_refuses_the_draft():
    q, p = torch.tensor([[0.5, 0.5, math.nan]]), torch.tensor([[0, 1.0, 0]] * 2)
    assert get_rejected_indices(q, p, None, [1]).tolist() == [[0]]
    assert sample_rejected(q, p, None, 0).item() == 1


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: top_k_sampling_batch(P[None]), "logits"),
        (lambda: top_k_sampling_batch([1.0]), "logits"),
        (lambda: top_k_sampling_batch(P / P), "row 0 of logits"),
        (lambda: top_k_sampling_batch(P, -2), "top_k"),
        (lambda: top_k_sampling_batch(P, 2, 7), "generator"),
        (lambda: top_p_sampling_batch(P, 1.5), "top_p"),
        (lambda: top_p_sampling_batch(P, 0.5, -1), "temperature"),
        (lambda: sample(("beam", 2), P), "strategy"),
        (lambda: get_rejected_indices(Q, P[:3], None, [0, 0, 0]), "target_probs"),
        (lambda: get_rejected_indices(Q, P, None, [0, 0]), "draft_tokens"),
        (lambda: get_rejected_indices(Q, P, None, [0, 0, 3]), "draft_tokens"),
        (lambda: sample_rejected(Q, P, None, 4), "num_accepted"),
        (lambda: sample_rejected(Q, P * math.nan, None, 0), "target_probs"),
    ],
)
def test_a_bad_argument_is_refused_by_name(call, name):
    with pytest.raises(ValueError, match=name):
        call()


@pytest.mark.gpu
def test_a_generator_on_another_device_is_refused():
    with pytest.raises(ValueError, match="generator must be on cuda"):
        top_p_sampling_batch(P.cuda(), generator=torch.Generator())
