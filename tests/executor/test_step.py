"""The values that carry a step, as a drafter sees them."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from specstep import LlmRequest, PyExecutor, SamplingParams, SpecstepError, load_engine
from specstep.core.step import NO_DRAFT, NO_SHARE
from support.checkpoints import tiny_checkpoint
from support.engines import FunctionDrafter, TableEngine, counting_table, make_sampler, run


class Observer(FunctionDrafter):
    def __init__(self, function, hidden_layers=()):
        super().__init__(function)
        self.hidden_layers, self.seen = hidden_layers, []

    def observe(self, scheduled, outputs, state):
        self.seen.append((scheduled.plan, scheduled.proposal, outputs, state.verdict))


def test_a_drafter_observes_every_step_with_its_plan_proposal_and_verdict():
    drafter = Observer(lambda request: [request.tokens[-1] + 1, 0, 0])
    executor = PyExecutor(TableEngine(counting_table(9)), make_sampler(), drafter, max_num_tokens=2)
    request = LlmRequest(0, [0, 1, 2], SamplingParams(max_tokens=4))
    assert run(executor, [request]) == [[3, 4, 5, 6]]
    plans, proposals, outputs, verdicts = zip(*drafter.seen, strict=True)
    shares = [plan.shares[0][:2] for plan in plans]
    assert shares == [(range(2), None), (range(2, 3), None), (None, 2), (None, 0)]
    assert [list(each.drafts[0].tokens) for each in proposals] == [[], [], [4, 0], []]
    assert [len(each.logits) for each in outputs] == [1, 1, 3, 1]
    assert verdicts[0] is None
    assert [each.tokens.tolist() for each in verdicts[1:]] == [[[3]], [[4, 5, -1]], [[6]]]
    assert (verdicts[2].slots, verdicts[2].num_accepted.tolist()) == ([0], [1])
    assert (request.share, request.draft) == (NO_SHARE, NO_DRAFT)


def test_a_drafter_starts_each_step_without_drafts():
    class Appending(FunctionDrafter):
        def prepare_draft_tokens(self, scheduled):
            for request in scheduled.generation_requests:
                request.py_draft_tokens.append(request.tokens[-1] + 1)

    request = LlmRequest(0, [0], SamplingParams(max_tokens=7))
    run(PyExecutor(TableEngine(counting_table(9)), make_sampler(), Appending(None)), [request])
    assert request.speculation.accepted == request.speculation.drafted == 3


def test_an_engine_without_hidden_states_is_refused_by_name():
    executor = PyExecutor(TableEngine(counting_table(9)), make_sampler(), Observer(list, [1]))
    with pytest.raises(SpecstepError, match=r"hidden_layers \[1\], which TableEngine lacks"):
        run(executor, [LlmRequest(0, [0])])


@pytest.mark.parametrize("max_rows", [3, 512])
def test_the_native_engine_gives_the_hidden_states_that_transformers_does(tmp_path, max_rows):
    folder = tiny_checkpoint(tmp_path, num_hidden_layers=4)
    engine, drafter = load_engine(folder, device="cpu"), Observer(lambda _: [1, 2], [0, 1, 3])
    engine.max_rows, params = max_rows, SamplingParams(max_tokens=4, ignore_eos=True)
    requests = [LlmRequest(i, range(5, 9 + i), params) for i in range(2)]
    plain = [LlmRequest(i, range(5, 9 + i), params) for i in range(2)]
    outputs = run(PyExecutor(engine, make_sampler(), drafter), requests)
    assert outputs == run(PyExecutor(engine, make_sampler()), plain)

    model, step = AutoModelForCausalLM.from_pretrained(folder), drafter.seen[1][2]
    assert step.positions == [range(4, 7), range(5, 8)]
    texts = [torch.tensor([[*r.tokens[: r.prompt_len + 1], 1, 2]]) for r in requests]
    expected = [model(text, output_hidden_states=True).hidden_states for text in texts]
    for layer in drafter.hidden_layers:
        rows = torch.cat([each[layer][0, -3:] for each in expected])
        torch.testing.assert_close(step.hidden_states[layer], rows, atol=1e-4, rtol=1e-4)
