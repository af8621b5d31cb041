import math

import pytest

from specstep import GuidedDecodingParams, LlmRequest, RequestError, SamplingParams

BAD_VALUES = {
    "max_tokens": [0, -1, 1.5, True, "3"],
    "temperature": [-0.1, math.nan, math.inf, "hot", 10**400],
    "top_k": [-2, 0.5],
    "top_p": [-0.1, 1.1, math.nan],
    "min_p": [-0.1, 2],
    "seed": [2**64, 1.0],
    "n": [0, 10**6],
    "stop": ["", [""], [3], "\ud800", 7],
    "stop_token_ids": [[-1], "ab", 3],
    "ignore_eos": ["no"],
    "min_tokens": [-1],
    "repetition_penalty": [0, -1],
    "presence_penalty": [math.inf],
    "logit_bias": [[1], {-1: 0}, {1: math.nan}, {1: math.inf}],
    "allowed_token_ids": [[], [1.5]],
    "bad_words": [[""]],
    "logits_processor": [3],
    "logprobs": [-1],
    "logprobs_mode": ["cooked"],
    "draft_len": [-1, 65],
    "prediction": [[-1], 4],
    "guided_decoding": [{"regex": "a"}],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD_VALUES[name]:
        with pytest.raises(ValueError, match=name):
            SamplingParams(**{name: value})


def test_options_that_contradict_each_other_are_refused():
    with pytest.raises(ValueError, match="min_tokens"):
        SamplingParams(min_tokens=5, max_tokens=4)
    with pytest.raises(ValueError, match="exactly one"):
        GuidedDecodingParams(regex="a", choice=["a"])


@pytest.mark.parametrize(
    ("options", "is_greedy"),
    [
        ({}, True),
        ({"seed": 3}, True),
        ({"temperature": 0, "top_p": 0.5}, True),
        ({"temperature": 2, "top_k": 1}, True),
        ({"top_k": 2}, False),
        ({"min_p": 0.1}, False),
        ({"temperature": 0.5}, False),
    ],
)
def test_decoding_is_greedy_until_a_temperature_or_filter_is_set(options, is_greedy):
    assert SamplingParams(**options).is_greedy is is_greedy


def test_later_changes_to_a_list_do_not_reach_the_options():
    stops = ["a"]
    params = SamplingParams(stop=stops)
    stops.append("b")
    assert params.stop == ("a",)


def test_text_options_need_a_tokenizer():
    with pytest.raises(RequestError, match="stop needs a tokenizer"):
        LlmRequest(0, [1], SamplingParams(stop="a"))


def test_none_leaves_any_option_unset():
    assert SamplingParams(**dict.fromkeys(vars(SamplingParams()))) == SamplingParams()
