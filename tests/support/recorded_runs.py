"""Runs a pair of engines in an executor, and checks every row of logits that they gave."""

import random

import torch

from specstep import LlmRequest, ModelDrafter, PyExecutor, SamplingParams, TorchSampler
from specstep.models.loaded_model import open_model
from specstep.models.loading import EngineOptions, load_checkpoint


def engine_for(model, **options):
    return load_checkpoint(open_model(model), EngineOptions(**options))


class Recorded:
    """An engine that notes each sequence and its logits, and spoils a share of the rows."""

    def __init__(self, engine, spoiled=0.0):
        self.engine, self.spoiled = engine, spoiled
        self.seen, self.rows_fed = [], 0
        self._random = random.Random(0)
        self.reserve, self.cache_usage = engine.reserve, None

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def forward(self, feeds):
        self.rows_fed += sum(feed.length - self.num_cached(feed.request_id) for feed in feeds)
        logits = self.engine.forward(feeds)
        each = logits.clone().split([feed.num_logits for feed in feeds])
        self.seen += [(feed.missing(0), rows) for feed, rows in zip(feeds, each, strict=True)]
        for row in logits:
            if self._random.random() < self.spoiled:
                row.neg_()
        return logits

    @torch.no_grad()
    def assert_matches(self, model):
        """Compares with one cache-free pass. A causal model cannot see the padding on the right."""
        longest = []
        for tokens in sorted({tuple(tokens) for tokens, _ in self.seen}, key=len, reverse=True):
            if not any(other[: len(tokens)] == tokens for other in longest):
                longest.append(tokens)
        ids = [[*tokens, *[0] * (len(longest[0]) - len(tokens))] for tokens in longest]
        logits = model(torch.tensor(ids), use_cache=False).logits
        expected = []
        for tokens, rows in self.seen:
            end = len(tokens)
            index = next(i for i, other in enumerate(ids) if other[:end] == tokens)
            expected.append(logits[index, end - len(rows) : end, : rows.shape[1]])
        actual = torch.cat([rows for _, rows in self.seen])
        torch.testing.assert_close(actual, torch.cat(expected), atol=2e-4, rtol=2e-4)


def staggered_requests(count=8, max_tokens=12):
    """Prompts of 1 to 29 tokens, with their own draft lengths, some of which never draft."""
    generator = random.Random(1)
    return [
        LlmRequest(
            index,
            generator.choices(range(256), k=1 + 4 * (index * 3 % 8)),
            SamplingParams(max_tokens=max_tokens - index % 3, draft_len=[4, 2, 3, 0, 1][index % 5]),
        )
        for index in range(count)
    ]


def run_staggered(target, draft, requests):
    """Adds a request before each step, feeds prompts in chunks, and returns the executor."""
    sampler = TorchSampler(TorchSampler.Args(max_seq_len=target.max_seq_len))
    executor = PyExecutor(target, sampler, ModelDrafter(draft, sampler, 4), max_num_tokens=18)
    for request in requests:
        executor.add_request(request)
        executor.step()
    while executor.has_requests:
        executor.step()
    assert {request.finish_reason for request in requests} == {"length"}
    return executor
