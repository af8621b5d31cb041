import pytest
import torch

from specstep import LLM, GuidedDecodingParams, SamplingParams
from support.heads import FEW_TOKENS
from support.manual import run_examples
from support.pairs import is_idle, visible

pytestmark = pytest.mark.filterwarnings("ignore:the target has kept")

FEW = {"allowed_token_ids": FEW_TOKENS}
OPTIONS = [
    FEW | {"logprobs": 2, "prompt_logprobs": 1},
    FEW | {"temperature": 1.5, "n": 2, "frequency_penalty": 0.3},
    {"temperature": 1, "top_k": 5, "bad_words": ["a"], "logprobs": 0, "logprobs_mode": "processed"},
    {"temperature": 2, "guided_decoding": GuidedDecodingParams(regex="[bdf]{9,20}")},
    FEW | {"temperature": 2, "min_tokens": 9, "stop_token_ids": [2], "prediction": [0, 4] * 9},
]
PARAMS = [SamplingParams(max_tokens=24, seed=i, **each) for i, each in enumerate(OPTIONS)]
PROMPTS = ["one two " * (1 + 2 * index) for index in range(len(OPTIONS))]


@pytest.mark.parametrize(
    "options",
    [{"random_seed": 0}, {"draft_len": 4, "max_num_tokens": 9, "kv_cache_tokens": 144}],
    ids=["auto", "short of room"],
)
def test_seeded_output_is_that_of_plain_decoding(head, options):
    with LLM(head.target) as plain:
        expected = visible(plain.generate(PROMPTS, PARAMS))
    with LLM(head.target, draft=head.draft, **options) as llm:
        for _ in range(2):
            results = llm.generate(PROMPTS, PARAMS)
            assert visible(results) == expected
            assert is_idle(llm)
    assert "draft_len" not in options or sum(result.speculation.accepted for result in results) > 9


@pytest.mark.parametrize("verification", ["rejection", "block", "coupled"])
def test_tokens_that_a_reduced_vocabulary_lacks_keep_their_probability(heads, verification):
    head, tokens = heads("eagle3"), [0, 1, 2]
    params = SamplingParams(temperature=3, allowed_token_ids=tokens, max_tokens=3, n=1500)
    shares = []
    for draft in (None, head.draft):
        with LLM(
            head.target, draft=draft, draft_len=1, verification=verification, random_seed=0
        ) as llm:
            [result] = llm.generate("ab", params)
        seconds = torch.tensor([output.token_ids[1] for output in result.outputs])
        shares.append((seconds.bincount() / params.n).tolist())
    assert result.speculation.accepted > params.n / 5
    assert shares[1] == pytest.approx(shares[0], abs=0.05)


def test_the_manuals_loop_takes_a_head(heads):
    head = heads("eagle3")
    names = run_examples("docs/embedding.md", head.target, head.draft, slice(1))
    with LLM(head.target) as llm:
        results = llm.generate(["The capital of France", "Tides are"], names["params"])
    assert [r.output_token_ids for r in names["requests"]] == [
        r.outputs[0].token_ids for r in results
    ]


def test_a_head_runs_on_two_ranks(heads):
    head = heads("eagle1")
    with LLM(head.target) as plain:
        expected = visible(plain.generate(PROMPTS, PARAMS))
    with LLM(
        head.target, draft=head.draft, draft_len=3, tensor_parallel_size=2, strict_ranks=True
    ) as llm:
        results = llm.generate(PROMPTS, PARAMS)
    assert visible(results) == expected
    assert sum(result.speculation.accepted for result in results) > 9
