"""Random batches on which sampling kernels are compared with the reference."""

import math
import random

import torch

from specstep.ops.sampling.cpu import load_cpu_kernels
from specstep.ops.sampling.interface import Drafts, Entry, Filters, Flag, Rule, Table
from specstep.ops.sampling.reference import ReferenceKernels

CPU = torch.device("cpu")
KEY = torch.tensor([-0x123456789ABCDEF])
REFERENCE = ReferenceKernels()
MAX_DRAFTS = 3

SHAPES = {
    "flat": torch.randn,
    "peaked": lambda size: torch.empty(size).exponential_() * 2,
    "long tail": lambda size: torch.empty(size).exponential_() * 0.9,
    "ties": lambda size: (torch.randn(size) * 2).round(),
    "equal": lambda size: torch.full(size, -3.0),
    "sorted": lambda size: torch.randn(size).sort().values,
    "masked": lambda size: torch.randn(size).masked_fill(torch.rand(size) < 0.7, -math.inf),
    "zeros": lambda size: torch.randn(size).sign() * 0.0,
    "subnormal": lambda size: torch.randn(size) * 1e-41,
    "huge": lambda size: (torch.rand(size) * 2 - 1) * 3.4e38,
    # The sample that guides top-p sees only the start of each group of 64.
    "misleading": lambda size: torch.randn(size) + (torch.arange(size[-1]) % 64 >= 16) * 3,
}


def random_filters(rng, vocab):
    return Filters(
        scale=rng.choice([1.0, 1.0, 1.25, 0.4, 20.0, 1e-30, 1e30]),
        log_min_p=rng.choice([-math.inf] * 4 + [0.0, -1.1, -7.3]),
        top_p=rng.choice([1.0, 1.0, 1e-9, 0.3137, 0.9013, 0.9871]),
        top_k=rng.choice([0, 0, 0, 0, 1, 5, 50, vocab // 3, vocab + 1]),
    )


def random_rows(rng, count, vocab, bad_rate=0.05):
    rows = SHAPES[rng.choice(list(SHAPES))]((count, vocab))
    for row in rows:
        if rng.random() < bad_rate:
            place = rng.choice([rng.randrange(vocab), vocab - 1, slice(None)])
            row[place] = rng.choice([math.nan, -math.nan, math.inf, -math.inf])
    return rows


def with_gaps(rows, dtype, device):
    """Gives rows an odd stride, with NaN between them to catch a read past their ends."""
    padded = torch.full((len(rows), rows.shape[1] + 3), math.nan, dtype=dtype, device=device)
    return padded[:, 1:-2].copy_(rows)


class Batch:
    """Requests with every rule, flag and filter, and with some bad rows and drafts."""

    def __init__(
        self, seed, size, vocab, dtype=torch.float32, draft_dtype=torch.float32, device=CPU
    ):
        self.device, self.key = device, KEY.to(device)
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.entries, self.draft_logits, self.draft_dtype = [], [], draft_dtype
        rows, self.tokens = [], []
        for index in range(size):
            rows.append(random_rows(rng, MAX_DRAFTS + 1, vocab))
            entry = Entry(
                random_filters(rng, vocab),
                first_row=index * (MAX_DRAFTS + 1),
                rule=rng.choice([*Rule, Rule.REJECTION, Rule.BLOCK, Rule.BLOCK]),
                flags=sum(flag for flag in Flag if rng.random() < 0.2),
                seed=rng.getrandbits(64),
                stream=rng.getrandbits(32),
                context=rng.getrandbits(64),
            )
            self.entries.append(self._add_drafts(rng, entry, rows[-1]))
        self.logits = with_gaps(torch.cat(rows), dtype, device)
        self.table = Table.pack(self.entries, device)

    def _add_drafts(self, rng, entry, rows):
        count, vocab = rng.choice([0, 1, 2, MAX_DRAFTS, MAX_DRAFTS]), rows.shape[1]
        error = random_rows(rng, count, vocab, bad_rate=0.1).clamp(-1, 1) * rng.choice([0, 0.3, 1])
        logits = with_gaps(rows[:count] + error, self.draft_dtype, self.device)
        entry = entry._replace(num_drafts=count, first_draft=len(self.tokens))
        for step in range(count):
            table = Table.pack([entry._replace(first_row=step)], CPU)
            earlier = torch.tensor([self.tokens[entry.first_draft :]], dtype=torch.int64)
            kernels = load_cpu_kernels() or REFERENCE
            token = kernels.draw(logits.cpu(), table, KEY, earlier).tokens.item()
            self.tokens.append(rng.choice([-1, vocab, 0]) if rng.random() < 0.05 else token)
        drawn = count and rng.random() < 0.8
        self.draft_logits.append(logits if drawn else None)
        address = logits.data_ptr() if drawn else 0
        return entry._replace(draft_stride=logits.stride(0), draft_address=address)

    def draw(self, kernels):
        earlier = torch.arange(3 * len(self.entries), device=self.device).view(3, -1).T[:, :2]
        return kernels.draw(self.logits, self.table, self.key, earlier)

    def verify(self, kernels, table=None):
        tokens = torch.tensor(self.tokens, dtype=torch.int64, device=self.device)
        drafts = Drafts(tokens, MAX_DRAFTS, self.draft_logits, self.draft_dtype)
        return kernels.verify(self.logits, table or self.table, self.key, drafts)

    def results(self, kernels, indices):
        table = Table.pack([self.entries[index] for index in indices], self.device)
        given = torch.tensor(indices, device=self.device) % self.logits.shape[1]
        return [
            self.verify(kernels, table),
            kernels.probs(self.logits, table),
            *kernels.draw(self.logits, table, self.key, given[:, None]),
            *kernels.logprobs(self.logits, table, given, 3),
        ]


def assert_same_distributions(probs, expected):
    # Rounding may move a cut by a token or two.
    assert (probs - expected).abs().sum(dim=-1).max() < 2e-4
