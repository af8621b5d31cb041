"""Audits a loaded pair of models through the calls that its users make."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from specstep.audit.head import check_head
from specstep.audit.report import AuditReport, Finding
from specstep.audit.statistics import check_false_alarm_rate, fit_uniform
from specstep.core.errors import RequestError
from specstep.core.outputs import CompletionOutput, RequestOutput
from specstep.core.results import SpeculationStats, TokenLogprobs
from specstep.core.sampling_params import SamplingParams
from specstep.core.validation import check_int
from specstep.executor.admission import Prompt
from specstep.executor.stats import ExecutorStats
from specstep.llm import LLM

DEFAULT_PROMPTS = ("Once upon a time", "The tide comes in because", "def mean(values):")

_DEFAULT_MAX_TOKENS = 32
_FIXED_DRAFT_LEN = 4
_TOP_TOKENS = 20
# The native kernels give equal bits. Other back ends round by the shape of the batch.
_LOGPROB_TOLERANCE = 1e-3


def audit_llm(
    llm: LLM,
    params: SamplingParams | None = None,
    *,
    prompts: Sequence[Prompt] = DEFAULT_PROMPTS,
    samples: int = 2000,
    false_alarm_rate: float = 1e-3,
) -> AuditReport:
    """Checks that speculation changes neither an LLM's seeded output nor its distribution.

    Args:
        llm: The pair, as you run it. Under `mpirun`, every rank makes this call.
        params: The options to audit; temperature 1 by default.
        prompts: Text like your own.
        samples: The tokens for the distribution test. Four times as many halve the smallest
            bias that it can see.
        false_alarm_rate: The chance that exact speculation fails the distribution test.
    """
    check_int("samples", samples, 1)
    check_false_alarm_rate(false_alarm_rate)
    if isinstance(prompts, str) or not prompts:
        raise ValueError("prompts must be a list of at least one prompt")
    params = params or SamplingParams(temperature=1)
    seed = params.seed or 0
    params = replace(
        params,
        max_tokens=params.max_tokens or params.min_tokens + _DEFAULT_MAX_TOKENS,
        seed=None,
        n=1,
        logprobs=_TOP_TOKENS,
        logprobs_mode="processed",
    )
    before = llm.engine.stats()
    findings = [_compare("greedy output", llm, prompts, replace(params, temperature=0))]
    if not params.is_greedy:
        findings.append(_compare("seeded output", llm, prompts, replace(params, seed=seed)))
        findings.append(_test_distribution(llm, prompts, params, samples, false_alarm_rate))
    if llm.engine.num_ranks > 1:
        findings.append(_check_ranks(llm.engine.num_ranks, before, llm.engine.stats()))
    return AuditReport(findings + check_head(llm, prompts), false_alarm_rate)


def _check_ranks(size: int, before: ExecutorStats, after: ExecutorStats) -> Finding:
    """Reads the guard, which repairs a disagreement and so hides it from the other checks."""
    mismatches = after.rank_mismatches - before.rank_mismatches
    detail = f"{size} ranks, {after.steps - before.steps} steps, {mismatches} mismatches"
    return Finding("the ranks draft, accept and draw alike", not mismatches, detail)


def _fixed_draft_len(llm: LLM) -> int:
    return min(_FIXED_DRAFT_LEN, llm.engine.limits.tree_size or _FIXED_DRAFT_LEN)


def _compare(name: str, llm: LLM, prompts: Sequence[Prompt], params: SamplingParams) -> Finding:
    """Runs each prompt plain and then, in another batch, at several draft lengths."""
    fixed = _fixed_draft_len(llm)
    plain_len, lengths = 0, [params.draft_len, 1, fixed]
    claim = "equals plain decoding's"
    if not params.is_greedy and llm.engine.verification in ("rejection", "block"):
        # These rules use a seed's numbers differently for each draft length.
        plain_len, lengths = fixed, [fixed] * 2
        claim = "repeats in another batch (only coupled verification makes it equal plain's)"
    expected = _generate(llm, prompts, [replace(params, draft_len=plain_len)] * len(prompts))
    each = [replace(params, draft_len=length) for length in lengths for _ in prompts]
    results = _generate(llm, list(prompts) * len(lengths), each)

    name, largest_gap = f"{name} {claim}", 0.0
    for index, (result, wanted) in enumerate(zip(results, cycle(expected))):
        got, want = result.outputs[0], wanted.outputs[0]
        largest_gap = max(largest_gap, _logprob_gap(got, want))
        if largest_gap > _LOGPROB_TOLERANCE:
            where = f"prompt {index % len(prompts)} with draft_len={each[index].draft_len}"
            if largest_gap == math.inf:
                return Finding(name, False, f"{where} gave {got.text!r}, not {want.text!r}")
            return Finding(name, False, f"{where} has a logprob off by {largest_gap:.2g}")
    logprobs = f"logprobs within {largest_gap:.1g}" if largest_gap else "identical logprobs"
    return Finding(name, True, f"{_describe(results)}, {logprobs}")


def _logprob_gap(got: CompletionOutput, want: CompletionOutput) -> float:
    """Returns the largest difference in the tokens' logprobs, or infinity for another output."""
    ours, theirs = ((one.token_ids, one.text, one.finish_reason) for one in (got, want))
    if ours != theirs:
        return math.inf
    steps = zip(got.token_ids, got.logprobs or (), want.logprobs or (), strict=True)
    return max(abs(ours[token].logprob - theirs[token].logprob) for token, ours, theirs in steps)


def _test_distribution(
    llm: LLM, prompts: Sequence[Prompt], params: SamplingParams, samples: int, rate: float
) -> Finding:
    """Places each token within the target's cumulative distribution at its own position.

    If the tokens follow the target, those places are independent and uniform whatever the text,
    so every token is a sample. The seeded check has shown the reported logprobs to be plain's.
    """
    # Half the requests must draft: `auto` rightly drafts little in a full batch.
    variants = [params, replace(params, draft_len=params.draft_len or _fixed_draft_len(llm))]
    jobs = cycle([(prompt, variant) for prompt in prompts for variant in variants])
    noise, name = random.Random(0), "unseeded output follows the target's distribution"
    results: list[RequestOutput] = []
    places: list[float] = []
    while len(places) < samples:
        count = math.ceil((samples - len(places)) / (params.max_tokens or 1))
        batch_prompts, batch_params = zip(*islice(jobs, count), strict=True)
        for result in _generate(llm, batch_prompts, batch_params):
            results.append(result)
            output = result.outputs[0]
            for token, logprobs in zip(output.token_ids, output.logprobs or (), strict=True):
                if logprobs[token].logprob == -math.inf:
                    return Finding(name, False, f"token {token} came out, though filtered away")
                places.append(_place(token, logprobs, noise.random()))
    fit = fit_uniform(places[:samples], rate)
    detail = f"{_describe(results)}, cumulative probability off by {fit.gap:.3f}"
    return Finding(name, fit.passed, detail, fit.smallest_bias)


def _place(token: int, logprobs: TokenLogprobs, uniform: float) -> float:
    """Picks a point in the token's share of [0, 1), with tokens laid out likeliest first."""
    own = logprobs[token]
    before = sum(math.exp(other.logprob) for other in logprobs.values() if other.rank < own.rank)
    share = math.exp(own.logprob) if own.rank <= _TOP_TOKENS else 1 - before
    return before + uniform * share


def _generate(
    llm: LLM, prompts: Sequence[Prompt], params: Sequence[SamplingParams]
) -> list[RequestOutput]:
    results = llm.generate(list(prompts), params)
    for result in results:
        if result.outputs[0].finish_reason not in ("stop", "length"):
            raise RequestError(f"an audited request failed: {result.outputs[0].error}")
    return results


def _describe(results: list[RequestOutput]) -> str:
    stats = sum((result.speculation for result in results), SpeculationStats())
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    drafts = f"{stats.accepted} of {stats.drafted} drafts kept"
    return f"{len(results)} requests, {tokens} tokens, {drafts if stats.drafted else 'no drafts'}"
