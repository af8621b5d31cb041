"""Faults that other engines have had, with table models and heads that are tables too."""

import math
from string import ascii_lowercase

import pytest
import torch

from specstep import LLM, GuidedDecodingParams, SamplingParams
from support.checkpoints import table_checkpoint
from support.engines import counting_table
from support.heads import table_head
from support.pairs import engines, is_idle

pytestmark = pytest.mark.filterwarnings("ignore:the target has kept")


@pytest.fixture
def load(tmp_path):
    def load(p, q=None, *, checkpoint=(), **options):
        target = table_checkpoint(tmp_path / "p", p, **dict(checkpoint))
        head = table_head(tmp_path / "q", target, p if q is None else q)
        usual = {"draft_len": 4, "random_seed": 0, "draft_quantization": None}
        return LLM(target, draft=head, **usual | options)

    return load


def logs(*probs):
    return torch.tensor(probs).log()


def only(llm, prompt, **options):
    return llm.generate([prompt], SamplingParams(**options))[0].outputs[0]


@pytest.mark.parametrize("verification", ["rejection", "block", "coupled"])
@pytest.mark.parametrize(
    ("p", "q", "options", "expected"),
    [
        (logs(0.5, 0.5), logs(0.6, 0.4), {"enable_mixed_sampler": False}, [0.5, 0.5]),
        (logs(0.56, 0.24, 0.1, 0.1), logs(0.3, 0.3, 0.2, 0.2), {"top_k": 2}, [0.7, 0.3, 0, 0]),
        (logs(0.1, 0.5, 0.4), logs(0.6, 0.35, 0.05), {"seed": 1}, [0.1, 0.5, 0.4]),
    ],
    ids=["likeliest drafts", "filtered drafts", "a seed"],
)
def test_tokens_follow_the_target(load, verification, p, q, options, expected):
    options = dict(options)
    is_mixed = options.pop("enable_mixed_sampler", True)
    params = SamplingParams(temperature=1, max_tokens=100, n=64, **options)
    with load(p, q, verification=verification, enable_mixed_sampler=is_mixed, draft_len=3) as llm:
        [result] = llm.generate([[0]], params)
    tokens = torch.tensor([output.token_ids for output in result.outputs]).flatten()
    assert (tokens.bincount(minlength=len(p)) / 6400).tolist() == pytest.approx(expected, abs=0.02)
    assert result.speculation.accepted > 1000


def test_a_head_that_equals_the_target_is_always_accepted_as_requests_come_and_go(load):
    params = [SamplingParams(max_tokens=3 + 9 * i, temperature=0.4 + i) for i in range(4)]
    with load(torch.randn(6, 6) * 2) as llm:
        results = llm.generate([[i] for i in range(4)], params)
    assert all(r.speculation.accepted == r.speculation.drafted > 0 for r in results)


def test_penalties_and_a_grammar_see_the_drafts_before_them(load):
    with load([3, 2.5, 2.2, 0]) as llm:
        assert only(llm, [3], presence_penalty=2, max_tokens=4).token_ids == [0, 1, 2, 0]
        assert (
            only(llm, [3], guided_decoding=GuidedDecodingParams(regex="(ab){4}")).text == "ab" * 4
        )


def test_stops_in_the_middle_of_a_block(load):
    with load(counting_table(26), checkpoint={"eos_token_id": 20}) as llm:
        for start in range(13, 20):
            output = only(llm, [start])
            assert (output.token_ids, output.finish_reason) == ([*range(start + 1, 21)], "stop")
        for stop, end, reason in ((3, 3, "stop"), (5, 4, "length")):
            output = only(llm, [0], max_tokens=4, stop_token_ids=[stop])
            assert (output.token_ids[-1], output.finish_reason) == (end, reason)
        for place in range(1, 12):
            parts = llm.stream([0], SamplingParams(stop=ascii_lowercase[place : place + 2]))
            assert "".join(part.outputs[0].text for part in parts) == ascii_lowercase[1:place]


@pytest.mark.parametrize("q", [logs(0.6, 0.3, 0.1), logs(0.1, 0.1, 0.8), [math.nan] * 3])
def test_logprobs_are_the_targets_raw_ones_in_every_slot(load, q):
    with load(logs(0.6, 0.3, 0.1), q) as llm:
        output = only(llm, [0], temperature=0.5, top_k=2, logprobs=2, max_tokens=20)
    assert set(output.token_ids) <= {0, 1}
    rows = [[row[0].logprob, row[1].logprob] for row in output.logprobs]
    assert rows == [pytest.approx([-0.511, -1.204], abs=1e-3)] * 20


def test_drafts_stay_within_the_context_limit(load):
    with load(counting_table(9), max_seq_len=32, draft_len=5) as llm:
        results = llm.generate([[0] * length for length in range(26, 32)])
    assert [len(result.outputs[0].token_ids) for result in results] == [6, 5, 4, 3, 2, 1]


def test_aborts_and_refused_drafts_give_back_every_page(load):
    with load(counting_table(9), counting_table(9, 2), draft_len=6, max_num_tokens=9) as llm:
        for steps in range(12):
            stream = llm.stream([1] * (7 + 3 * steps), SamplingParams(max_tokens=40))
            assert len([next(stream) for _ in range(steps)]) == steps
            stream.close()
            assert is_idle(llm) and not engines(llm)[1].num_cached(steps)


def test_a_padding_row_is_never_drafted(load):
    table = counting_table(12).index_fill(1, torch.tensor([11]), 99)
    with load(table, checkpoint={"tokens": list("abcdefghij")}) as llm:
        [result] = llm.generate([[0]], SamplingParams(max_tokens=9))
    assert result.outputs[0].token_ids == list(range(1, 10))
    assert result.speculation.accepted == result.speculation.drafted > 0
