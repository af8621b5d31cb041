import string

import pytest

from specstep import LLM, SamplingParams
from support.checkpoints import table_checkpoint
from support.engines import counting_table

LETTERS = string.ascii_lowercase
EOS = 25


@pytest.fixture(scope="module")
def alphabet(tmp_path_factory):
    """A model that recites the alphabet, and ends at z."""
    path = tmp_path_factory.mktemp("alphabet")
    return table_checkpoint(path, counting_table(26), eos_token_id=EOS)


@pytest.fixture(scope="module")
def llm(alphabet):
    with LLM(alphabet, draft=alphabet, draft_len=4, draft_quantization=None) as llm:
        yield llm


def stream(llm, prompt, **options):
    outputs = [part.outputs[0] for part in llm.stream(prompt, SamplingParams(**options))]
    assert all(output.finish_reason is None for output in outputs[:-1])
    tokens = [token for output in outputs for token in output.token_ids]
    return "".join(output.text for output in outputs), tokens, outputs[-1].finish_reason


@pytest.mark.parametrize("length", range(1, 13))
def test_eos_ends_a_block_in_every_slot(llm, length):
    tokens = list(range(EOS - length + 1, EOS + 1))
    assert stream(llm, [EOS - length]) == (LETTERS[tokens[0] : EOS], tokens, "stop")


def test_ignore_eos_goes_on(llm):
    assert stream(llm, "w", ignore_eos=True, max_tokens=5) == (
        "xyzab",
        [23, 24, 25, 0, 1],
        "length",
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop_token_ids": [3]}, ("bc", [1, 2, 3], "stop")),
        ({"stop_token_ids": [4]}, ("bcd", [1, 2, 3, 4], "stop")),
        ({"stop_token_ids": [5]}, ("bcde", [1, 2, 3, 4], "length")),
        ({"stop": "d"}, ("bc", [1, 2, 3], "stop")),
        ({"stop": "ef"}, ("bcde", [1, 2, 3, 4], "length")),
    ],
)
def test_the_earlier_of_a_stop_and_max_tokens_wins(llm, options, expected):
    assert stream(llm, "a", max_tokens=4, **options) == expected


@pytest.mark.parametrize("start", range(1, 16))
def test_a_stop_string_is_found_and_never_streamed_anywhere_in_a_block(llm, start):
    result = stream(llm, "a", stop=LETTERS[start : start + 2], draft_len=8)
    assert result == (LETTERS[1:start], list(range(1, start + 2)), "stop")


def test_the_context_limit_cuts_where_plain_decoding_would(alphabet):
    with LLM(alphabet, draft=alphabet, draft_len=5, max_seq_len=32) as llm:
        for length in range(22, 32):
            assert stream(llm, [0] * length)[1:] == (list(range(1, 33 - length)), "length")
        for length in (32, 33):
            with pytest.raises(ValueError, match=f"has {length} tokens.* limit of 32"):
                llm.generate([[0] * length])


def test_each_token_says_how_it_came_about(alphabet, llm, tmp_path):
    [result] = llm.generate("a", SamplingParams(max_tokens=6))
    assert result.outputs[0].token_sources == ["plain", *["accepted"] * 4, "bonus"]
    assert vars(result.speculation) == {"drafted": 4, "accepted": 4, "steps": 2}
    with LLM(alphabet, draft=table_checkpoint(tmp_path, counting_table(26, 2)), draft_len=2) as bad:
        [result] = bad.generate("a", SamplingParams(max_tokens=3))
    assert result.outputs[0].token_sources == ["plain", "corrected", "plain"]


@pytest.mark.parametrize("place", range(1, 8))
def test_the_stop_string_or_token_is_kept_on_request(llm, place):
    keep, expected = {"include_stop_str_in_output": True}, LETTERS[1 : place + 2]
    assert stream(llm, "a", stop=LETTERS[place : place + 2], **keep)[0] == expected
    assert stream(llm, "a", stop_token_ids=[place + 1], **keep)[0] == expected
