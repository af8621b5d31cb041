"""A pretrained model, whose 9 heads the ranks cannot share evenly, as its own rounded draft."""

import sys

from specstep import LLM
from support.pairs import visible
from support.rank_checks import PROMPTS, main, params


def check_seeded_output_is_one_ranks():
    model, options = sys.argv[1], params(12, temperature=0.8, seed=7, logprobs=3)
    with LLM(model, tensor_parallel_size=1, device="cpu") as alone:
        expected = visible(alone.generate(PROMPTS, options))
    with LLM(model, draft=model, draft_len=3, strict_ranks=True, device="cpu") as llm:
        results = llm.generate(PROMPTS, options)
    assert visible(results) == expected
    assert results[0].speculation.accepted


main(globals())
