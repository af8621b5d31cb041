"""An `LLM` may be loaded and called inside `torch.inference_mode`, and then called outside it."""

import pytest
import torch

from specstep import LLM, SamplingParams
from support.pairs import visible

pytestmark = pytest.mark.filterwarnings("ignore:the target has kept")


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize("kind", ["model", "eagle3", "dflash"])
def test_the_output_is_the_same_inside_and_outside(pair, heads, kind, backend):
    models = pair if kind == "model" else heads(kind)
    params = SamplingParams(temperature=1, seed=0, max_tokens=20, presence_penalty=1)

    with torch.inference_mode():
        llm = LLM(models.target, draft=models.draft, draft_len=3, backend=backend)
        expected = visible(llm.generate("one two", params))

    assert visible(llm.generate("one two", params)) == expected
