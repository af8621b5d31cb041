"""Audits a verifier function on synthetic models whose every sequence has a known probability."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from specstep.audit.report import AuditReport, Finding
from specstep.audit.statistics import check_false_alarm_rate, fit_frequencies
from specstep.core.validation import check_int

Verifier: TypeAlias = Callable[[Tensor, Tensor, Tensor, torch.Generator], Sequence[int] | Tensor]


class _Case(NamedTuple):
    """Two Markov chains: row `i` is the distribution after token `i`, and both start after 0."""

    name: str
    draft_len: int
    target: list[list[float]]
    draft: list[list[float]]


_TARGET = [[0.1, 0.5, 0.4], [0.7, 0.2, 0.1], [0.25, 0.15, 0.6]]
_DRAFT = [[0.6, 0.35, 0.05], [0.3, 0.3, 0.4], [0.5, 0.3, 0.2]]
_CASES = (
    _Case("one draft", 1, _TARGET, _DRAFT),
    _Case("three drafts", 3, _TARGET, _DRAFT),
    _Case("undrawn drafts", 2, _TARGET, [[0, 1, 0], [1, 0, 0], [0, 0, 1]]),
    _Case(
        "filtered rows",
        2,
        [[0, 0.7, 0.3], [0.5, 0, 0.5], [1, 0, 0]],
        [[0.5, 0.5, 0], [0.2, 0.4, 0.4], [0, 0.5, 0.5]],
    ),
)


def audit_verifier(
    verifier: Verifier, *, samples: int = 10_000, false_alarm_rate: float = 1e-3, seed: int = 0
) -> AuditReport:
    """Checks that a verifier's output follows the target's distribution.

    Args:
        verifier: Called as `verifier(draft_tokens, draft_probs, target_probs, generator)`, with
            `[k]` int64 drafts, the `[k, vocab]` distributions they were drawn from and the
            target's `[k + 1, vocab]`. It returns the step's tokens: the drafts that it keeps and
            then one more.
        samples: The calls for each of four pairs of models.
        false_alarm_rate: The chance that an exact verifier fails.
        seed: Seeds the drafts and the generator.
    """
    check_int("samples", samples, 1)
    check_false_alarm_rate(false_alarm_rate)
    generator = torch.Generator().manual_seed(seed)
    rate = false_alarm_rate / len(_CASES)
    findings = [_audit_case(verifier, case, samples, rate, generator) for case in _CASES]
    return AuditReport(findings, false_alarm_rate)


def _audit_case(
    verifier: Verifier, case: _Case, samples: int, rate: float, generator: torch.Generator
) -> Finding:
    length = case.draft_len + 1
    probs = {
        tokens: prod(case.target[a][b] for a, b in zip((0, *tokens), tokens, strict=False))
        for size in range(1, length + 1)
        for tokens in product(range(len(case.target)), repeat=size)
    }
    counts: Counter[tuple[int, ...]] = Counter()
    try:
        for tokens in _outputs(verifier, case, samples, generator):
            counts.update(tuple(tokens[:size]) for size in range(1, length + 1))
    except Exception as error:  # Whatever the user's function does wrong is a finding.
        return Finding(case.name, False, f"the verifier failed with {error!r}")
    fit = fit_frequencies(counts, probs, samples, rate)
    detail = f"{samples} calls, {len(probs)} sequences, the worst off by {fit.gap:.3f}"
    return Finding(case.name, fit.passed, detail, fit.smallest_bias)


def _outputs(
    verifier: Verifier, case: _Case, samples: int, generator: torch.Generator
) -> Iterator[list[int]]:
    """Yields each call's tokens, continued by the target itself to the longest possible."""
    target, draft = (torch.tensor(rows, dtype=torch.float32) for rows in (case.target, case.draft))
    paths = torch.zeros(samples, case.draft_len + 1, dtype=torch.int64)
    for step in range(case.draft_len):
        paths[:, step + 1] = draft[paths[:, step]].multinomial(1, generator=generator)[:, 0]
    # For each previous token, the target's own draw for each sample and position.
    draws = target.multinomial(paths.numel(), replacement=True, generator=generator)
    next_tokens = draws.view(-1, *paths.shape).permute(1, 2, 0).tolist()

    for path, following in zip(paths, next_tokens, strict=True):
        result = verifier(path[1:], draft[path[:-1]], target[path], generator)
        tokens = [int(token) for token in result]
        if not (0 < len(tokens) <= len(path) and 0 <= min(tokens) <= max(tokens) < len(target)):
            raise ValueError(f"it returned {tokens} for {case.draft_len} drafts")
        while len(tokens) < len(path):
            tokens.append(following[len(tokens)][tokens[-1]])
        yield tokens
