"""Engines and drafters that need no checkpoint, and a loop that runs them."""

import torch

from specstep import Drafter, PyExecutor, TorchSampler
from specstep.core.step import shared_length


class TableEngine:
    """Gives `table[token]` as the logits after `token`, and checks how it is driven."""

    def __init__(self, table, max_seq_len=4096, on_pass=None, **abilities):
        self.table = torch.as_tensor(table, dtype=torch.float32)
        self.vocab_size = self.table.shape[-1]
        self.table = self.table.expand(self.vocab_size, -1)
        self.max_seq_len = max_seq_len
        self.on_pass = on_pass
        self.cached = {}
        self.feeds, self.branched = [], {}
        vars(self).update(abilities)

    def num_cached(self, request_id):
        return len(self.cached.get(request_id, ()))

    def forward(self, feeds):
        self.feeds, last_tokens, rows = feeds, [], 0
        for feed in feeds:
            cached = self.cached.setdefault(feed.request_id, [])
            assert cached == feed.missing(0)[: len(cached)], "a refused token is still cached"
            missing = feed.missing(len(cached))
            assert 0 < feed.num_logits <= len(missing)
            assert feed.length <= self.max_seq_len
            cached += missing[: len(missing) - feed.num_side_drafts]
            if feed.parents:
                self.branched[feed.request_id] = feed.tokens
            last_tokens += missing[-feed.num_logits :]
            rows += len(missing)
        if self.on_pass:
            self.on_pass(rows)
        return self.table[last_tokens]

    def truncate(self, request_id, num_tokens):
        if tokens := self.branched.pop(request_id, None):
            num_tokens = min(num_tokens, shared_length(tokens, self.cached.get(request_id, ())))
        del self.cached.get(request_id, [])[num_tokens:]

    def free(self, request_id):
        self.cached.pop(request_id, None)


class FunctionDrafter(Drafter):
    """Drafts `function(request)`."""

    def __init__(self, function):
        self.function = function

    def prepare_draft_tokens(self, scheduled):
        for request in scheduled.generation_requests:
            request.py_draft_tokens = self.function(request)


def counting_table(vocab, step=1):
    """Logits under which token `i` is all but surely followed by `i + step`."""
    return 30 * torch.eye(vocab).roll(step, dims=1)


def make_sampler(**args):
    defaults = {
        "max_seq_len": 4096,
        "max_draft_len": 64,
        "max_num_sequences": 64,
        "max_beam_width": 1,
        "enable_mixed_sampler": True,
    }
    return TorchSampler(TorchSampler.Args(**defaults | args))


def run(executor: PyExecutor, requests):
    """Runs requests to their end, and returns their outputs."""
    for request in requests:
        executor.add_request(request)
    while executor.has_requests:
        executor.step()
    return [request.output_token_ids for request in requests]
