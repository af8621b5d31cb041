import math

import pytest
import torch

from specstep.sampler import (
    PLACEHOLDER_TOKEN_ID,
    RejectionSampler,
    SamplingMetadata,
    SpecDecodeMetadata,
)
from support.sampler_loop import frequencies

P = PLACEHOLDER_TOKEN_ID


def arguments(drafts, choices, device="cpu", **options):
    """Inputs whose target is all but sure of `choices`; each request's last is its bonus."""
    rows = [token for tokens in choices for token in tokens[:-1]]
    return {
        "metadata": SpecDecodeMetadata.make_dummy(drafts, device),
        "draft_probs": None,
        "target_logits": torch.eye(8, device=device)[rows] * 100,
        "bonus_token_ids": torch.tensor([tokens[-1:] for tokens in choices], device=device),
        "sampling_metadata": SamplingMetadata(**options),
    }


@pytest.mark.parametrize(
    ("drafts", "choices", "expected"),
    [
        ([[1, 2, 3]], [[1, 2, 3, 4]], [[1, 2, 3, 4]]),
        ([[1, 2, 3]], [[1, 5, 3, 4]], [[1, 5, P, P]]),
        ([[1, 2], [3]], [[1, 2, 5], [3, 4]], [[1, 2, 5], [3, 4, P]]),
        ([[]], [[5]], [[5]]),
        ([[], [1], []], [[5], [2, 3], [6]], [[5, P], [2, P], [6, P]]),
    ],
)
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_drafts_are_kept_up_to_the_first_wrong_one(device, drafts, choices, expected, temperature):
    inputs = arguments(drafts, choices, device, temperature=torch.full((len(drafts),), temperature))
    output = RejectionSampler()(**inputs)
    assert (output.tolist(), output.dtype) == (expected, torch.int32)


def sampled(sampler, device, count, drawn=True, **options):
    q = torch.tensor([0.1, 0.2, 0.3, 0.4], device=device).expand(count, -1)
    drafts = torch.multinomial(q.cpu(), 1, generator=torch.Generator().manual_seed(0))
    return sampler(
        SpecDecodeMetadata.make_dummy(drafts.tolist(), device),
        q if drawn else None,
        torch.tensor([0.56, 0.24, 0.15, 0.05], device=device).log().expand(count, -1),
        torch.zeros(count, dtype=torch.int32, device=device),
        SamplingMetadata(torch.ones(count), **options),
    )


@pytest.mark.parametrize("drawn", [True, False])
def test_filters_apply_to_the_target_and_not_to_the_given_draft_probs(device, drawn):
    output = sampled(RejectionSampler(), device, 5000, drawn, top_k=torch.full((5000,), 2))
    assert frequencies(output[:, 0], 4) == pytest.approx([0.7, 0.3, 0, 0], abs=0.025)


def test_rows_with_their_own_generator_repeat_while_the_others_do_not(device):
    sampler = RejectionSampler()

    def run():
        generators = {index: torch.Generator(device).manual_seed(index) for index in range(30)}
        return sampled(sampler, device, 60, generators=generators)

    first, second = run(), run()
    assert torch.equal(first[:30], second[:30])
    assert not torch.equal(first[30:], second[30:])


def test_its_own_generator_has_the_default_seed(device):
    given = RejectionSampler(torch.Generator(device).manual_seed(42))
    assert torch.equal(sampled(RejectionSampler(), device, 50), sampled(given, device, 50))


@pytest.mark.parametrize("q", [0.0, math.nan])
def test_a_draft_that_could_not_have_been_drawn_gets_no_bonus(device, q):
    inputs = arguments([[1]], [[1, 3]], device, temperature=[1.0])
    inputs["draft_probs"] = torch.tensor([[1, q, 0, 0, 0, 0, 0, 0]], device=device)
    assert RejectionSampler()(**inputs).tolist() == [[1, P]]


def test_a_nan_target_row_spares_the_other_requests(device):
    inputs = arguments([[1], [2]], [[1, 3], [2, 4]], device)
    inputs["target_logits"][0] = math.nan
    with pytest.warns(RuntimeWarning, match=r"requests \[0\]"):
        assert RejectionSampler()(**inputs).tolist() == [[P, P], [2, 4]]


def test_vllms_other_fields_are_accepted_when_empty():
    empty = {"frequency_penalties": torch.tensor([]), "repetition_penalties": torch.ones(1)}
    inputs = arguments([[1]], [[1, 2]], all_greedy=True, logit_bias=[None], min_tokens={}, **empty)
    assert RejectionSampler()(**inputs).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalties": torch.ones(1)},
        {"bad_words_token_ids": {0: [[1]]}},
        {"allowed_token_ids_mask": torch.ones(1, 8, dtype=torch.bool)},
        {"temperature": torch.ones(2)},
        {"temperature": torch.tensor([math.nan])},
        {"top_p": [2.0], "temperature": [1.0]},
        {"generators": {1: torch.Generator()}},
        {"generators": {0: 7}},
    ],
)
def test_a_bad_or_unsupported_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RejectionSampler()(**arguments([[1]], [[1, 2]], **options))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"target_logits": torch.zeros(2, 8)}, "target_logits"),
        ({"draft_probs": torch.zeros(1, 7)}, "draft_probs"),
        ({"draft_probs": torch.zeros(1, 8, device="meta")}, "draft_probs"),
        ({"bonus_token_ids": torch.tensor([8])}, "bonus_token_ids"),
        ({"bonus_token_ids": torch.tensor([1.0])}, "bonus_token_ids"),
        ({"bonus_token_ids": torch.tensor([1, 1])}, "bonus_token_ids"),
        ({"metadata": SpecDecodeMetadata(torch.tensor([8]), [1])}, "draft_token_ids"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(change, name):
    with pytest.raises(ValueError, match=name):
        RejectionSampler()(**arguments([[1]], [[1, 2]]) | change)
