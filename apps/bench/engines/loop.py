"""A user's own loop: that of `docs/embedding.md`, on public names alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from specstep import (
    DraftBudget,
    LlmRequest,
    ModelDrafter,
    NGramDrafter,
    ScheduledRequests,
    TorchSampler,
    load_engine,
)
from specstep.apps.bench.engines.base import Timing, Work
from specstep.apps.bench.engines.own import sampling_params, time_steps
from specstep.apps.bench.engines.worker import Worker


@dataclass(frozen=True)
class LoopSpec:
    """The arguments of `load_engine` for each model, as pairs."""

    target: tuple[tuple[str, Any], ...]
    draft: tuple[tuple[str, Any], ...]

    def start(self, threads: int) -> Worker:
        """See `EngineSpec.start`."""
        return Worker("the loop", partial(LoopEngine, self), threads)


class LoopEngine:
    """Times the loop. Its budget keeps what it learns, as `LLM`'s does."""

    def __init__(self, spec: LoopSpec) -> None:
        target = load_engine(**dict(spec.target))
        draft = load_engine(**dict(spec.draft), draft_for=target)
        args = TorchSampler.Args(max_seq_len=target.max_seq_len, verification="auto")
        sampler = TorchSampler(args, target.communicator)
        drafter = NGramDrafter(16, beside=ModelDrafter(draft, sampler, 16))
        budget = DraftBudget(target, drafter, sampler)
        self._parts = target, drafter, sampler, budget

    def run(self, work: Work) -> Timing:
        """See `Engine.run`."""
        return time_steps(work, self._steps(work))

    def _steps(self, work: Work) -> Iterator[list[LlmRequest]]:
        target, drafter, sampler, budget = self._parts
        params, prompts = sampling_params(work), work.prompts
        text = {"tokenizer": target.tokenizer, "eos_token_ids": target.eos_token_ids}
        requests = [
            LlmRequest(index, prompt, params, **text) for index, prompt in enumerate(prompts)
        ]
        scheduled = ScheduledRequests(context_requests=requests)
        while running := scheduled.all_requests():
            budget.plan(scheduled)
            drafter.prepare_draft_tokens(scheduled)
            sampler.agree_on_drafts(scheduled)
            outputs = target.forward(scheduled.feeds(drafter.hidden_layers))
            state = sampler.sample_async(scheduled, outputs)
            drafter.observe(scheduled, outputs, state)
            sampler.update_requests(state)
            budget.observe(scheduled)
            for request in running:
                target.truncate(request.request_id, len(request.tokens) - 1)
                if request.is_finished:
                    target.free(request.request_id)
                    drafter.free(request.request_id)
            scheduled = ScheduledRequests(
                generation_requests=[r for r in running if not r.is_finished]
            )
            yield requests
