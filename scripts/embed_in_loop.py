"""Someone else's executor: two plain transformers models under specstep's drafter and sampler.

With `mpirun -n 2 python embed_in_loop.py --mpi`, the sampler keeps the ranks' loops in lockstep.
"""

import argparse
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from specstep import (
    Feed,
    LlmRequest,
    ModelDrafter,
    ModelEngine,
    SamplingParams,
    ScheduledRequests,
    TorchSampler,
)


class TransformersEngine:
    """A `ModelEngine` that keeps one transformers cache for each request."""

    def __init__(self, name: str, device: str) -> None:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model = model.to(device)
        self.vocab_size: int = model.config.vocab_size
        self.max_seq_len: int = model.config.max_position_embeddings
        self.caches: dict[int, DynamicCache] = {}
        # transformers is renaming this argument.
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self.cache_argument = "cache" if is_renamed else "past_key_values"

    def num_cached(self, request_id: int) -> int:
        """Counts a request's cached tokens."""
        return self.caches[request_id].get_seq_length() if request_id in self.caches else 0

    @torch.no_grad()
    def forward(self, feeds: Sequence[Feed]) -> torch.Tensor:
        """Runs each feed's missing tokens, and returns `[rows, vocab]` logits."""
        rows = []
        for feed in feeds:
            missing = feed.missing(self.num_cached(feed.request_id))
            cache = self.caches.setdefault(feed.request_id, DynamicCache())
            token_ids = torch.tensor([missing], device=self.model.device)
            logits = self.model(token_ids, use_cache=True, **{self.cache_argument: cache}).logits[0]
            rows.append(logits[len(missing) - feed.num_logits :])
        return torch.cat(rows)

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """Forgets the tokens after the first `num_tokens`."""
        if (surplus := self.num_cached(request_id) - num_tokens) > 0:
            self.caches[request_id].crop(-surplus)

    def free(self, request_id: int) -> None:
        """Forgets a request."""
        self.caches.pop(request_id, None)


def run(
    requests: list[LlmRequest], target: ModelEngine, drafter: ModelDrafter, sampler: TorchSampler
) -> None:
    """Steps until every request has ended."""
    scheduled = ScheduledRequests(context_requests=requests)
    while running := scheduled.all_requests():
        drafter.prepare_draft_tokens(scheduled)
        sampler.agree_on_drafts(scheduled)  # One rank can leave this out.
        logits = target.forward([request.feed() for request in running])
        sampler.update_requests(sampler.sample_async(scheduled, {"logits": logits}))
        for request in running:
            # The newest token has not been fed, and refused drafts must go.
            target.truncate(request.request_id, len(request.tokens) - 1)
            if request.is_finished:
                target.free(request.request_id)
                drafter.free(request.request_id)
        scheduled = ScheduledRequests(generation_requests=[r for r in running if not r.is_finished])


def main() -> None:
    """Completes the prompts in one batch."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The capital of France", "Tides are"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-len", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mpi", action="store_true", help="join mpirun's ranks")
    args = parser.parse_args()
    communicator = None
    if args.mpi:
        from mpi4py import MPI

        communicator = MPI.COMM_WORLD

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    target = TransformersEngine(args.model, args.device)
    sampler = TorchSampler(
        TorchSampler.Args(
            max_seq_len=target.max_seq_len,
            max_draft_len=args.draft_len,
            max_num_sequences=len(args.prompts),
            max_beam_width=1,
            enable_mixed_sampler=True,
        ),
        communicator,
    )
    drafter = ModelDrafter(TransformersEngine(args.draft, args.device), sampler, args.draft_len)
    params = SamplingParams(max_tokens=args.max_tokens, temperature=args.temperature, top_p=0.95)
    eos = [tokenizer.eos_token_id]
    requests = [
        LlmRequest(index, tokenizer.encode(prompt), params, eos_token_ids=eos, tokenizer=tokenizer)
        for index, prompt in enumerate(args.prompts)
    ]
    run(requests, target, drafter, sampler)
    if communicator is not None:
        outputs = communicator.allgather([request.tokens for request in requests])
        if communicator.rank:
            return
        same, mismatches = outputs.count(outputs[0]), sampler.rank_mismatches
        print(f"{same} of {communicator.size} ranks have this output; {mismatches} mismatches")
    for request in requests:
        stats = request.speculation
        print(f"{request.text!r}\n  accepted {stats.accepted} of {stats.drafted} drafts")


if __name__ == "__main__":
    main()
