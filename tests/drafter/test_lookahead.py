import random

import pytest
import torch

from specstep import LlmRequest, ModelDrafter, PyExecutor, SamplingParams
from support.checkpoints import tiny_checkpoint
from support.engines import TableEngine, counting_table, make_sampler, run
from support.native import assert_same_logits, native_engine


def drafting_trace(looks_ahead, target, draft, prompts, params):
    """Returns the outputs, and the drafts and draft logits of every step."""
    sampler, trace = make_sampler(), []
    draft.has_spare_rows = looks_ahead
    executor = PyExecutor(target, sampler, ModelDrafter(draft, sampler, 6))
    requests = [LlmRequest(i, prompt, params) for i, prompt in enumerate(prompts)]
    for request in requests:
        executor.add_request(request)
    while executor.has_requests:
        drafting = [request for request in executor.step() if request.py_draft_tokens]
        trace += [
            (request.py_draft_tokens, request.py_draft_logits.clone()) for request in drafting
        ]
    return [request.output_token_ids for request in requests], trace


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("batch", [1, 3])
def test_the_drafts_and_their_logits_are_the_same_without_it(tmp_path, temperature, batch):
    rng = random.Random(0)
    prompts = [rng.choices(range(3), k=10 + 9 * i) for i in range(batch)]
    params = SamplingParams(temperature=temperature, allowed_token_ids=range(3))
    target = native_engine(tiny_checkpoint(tmp_path / "target"), max_seq_len=90)
    draft = native_engine(tiny_checkpoint(tmp_path / "draft", seed=1), page_size=4, max_seq_len=70)
    expected, expected_trace = drafting_trace(False, target, draft, prompts, params)
    outputs, trace = drafting_trace(True, target, draft, prompts, params)
    assert outputs == expected
    assert [tokens for tokens, _ in trace] == [tokens for tokens, _ in expected_trace]
    assert_same_logits(draft, *(torch.cat([row for _, row in t]) for t in (trace, expected_trace)))
    assert draft.cache_usage == 0


@pytest.mark.parametrize(("prompt", "passes"), [([*range(50), 0], 8), ([0], 24)])
def test_a_text_that_repeats_takes_fewer_draft_passes(prompt, passes):
    sampler, rows = make_sampler(), []
    drafter = ModelDrafter(
        TableEngine(counting_table(50), on_pass=rows.append, has_spare_rows=True), sampler, 6
    )
    executor = PyExecutor(TableEngine(counting_table(50)), sampler, drafter)
    request = LlmRequest(0, prompt, SamplingParams(max_tokens=29))
    assert run(executor, [request]) == [list(range(1, 30))]
    assert (request.speculation.drafted, len(rows)) == (24, passes)
