"""The arithmetic of choosing draft lengths: functions of chances and costs alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

Cost: TypeAlias = Callable[[int], float]

# Estimates are noisy, so a plan must beat plain decoding by this factor.
_MARGIN = 1.02


@dataclass(frozen=True, slots=True)
class Option:
    """The drafts that one request could get.

    Attributes:
        gains: For each draft, the chance that it and all before it are accepted.
        runs_model: Whether each draft costs a row in a pass of the draft model.
        entry_seconds: What drafting at all adds to this step.
    """

    gains: Sequence[float]
    runs_model: bool
    entry_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Plan:
    """Draft lengths, one for each option, and the tokens a second that they should give."""

    lengths: list[int]
    speed: float


def plan_lengths(options: Sequence[Option], rows: int, verify: Cost, draft: Cost) -> Plan:
    """Chooses the lengths that give the most tokens a second.

    Drafts are added from the likeliest down, and the best point on the way is taken.

    Args:
        options: One for each generating request.
        rows: The rows of the target's pass without any draft. Each counts as a token.
        verify: The seconds of a target pass, by rows.
        draft: The seconds of a draft pass, by rows.
    """
    candidates = sorted(
        (-gain, depth, index)
        for index, option in enumerate(options)
        for depth, gain in enumerate(option.gains)
    )
    plain_speed = rows / verify(rows)
    best_speed, best_count = plain_speed * _MARGIN, 0
    tokens, draft_seconds = float(rows), 0.0
    pass_rows: dict[int, int] = {}
    for count, (negative_gain, depth, index) in enumerate(candidates, 1):
        tokens -= negative_gain
        if depth == 0:
            draft_seconds += options[index].entry_seconds
        if options[index].runs_model:
            before = pass_rows.get(depth, 0)
            pass_rows[depth] = before + 1
            draft_seconds += max(draft(before + 1) - draft(before), 0)
        speed = tokens / (max(verify(rows + count), verify(rows)) + draft_seconds)
        if speed > best_speed:
            best_speed, best_count = speed, count
        elif speed < 0.8 * best_speed and count > best_count + 8:
            break
    lengths = [0] * len(options)
    for _, _, index in candidates[:best_count]:
        lengths[index] += 1
    return Plan(lengths, best_speed if best_count else plain_speed)


def worth_another_pass(
    gains: Sequence[float], rows: int, speed: float, verify: Cost, draft: Cost
) -> list[bool]:
    """Says which requests should draft one more token.

    A token is worth drafting when it is expected to give more than its time would at the usual
    speed.

    Args:
        gains: For each request, the chance that its drafts so far and the next are accepted.
        rows: The rows of the target's pass with the drafts so far.
        speed: The usual tokens a second.
        verify: The seconds of a target pass, by rows.
        draft: The seconds of a draft pass, by rows.
    """
    return _worth(gains, speed, lambda count: draft(count) + _added(verify, rows, count))


def worth_a_row(gains: Sequence[float], rows: int, speed: float, verify: Cost) -> list[bool]:
    """The same for tokens that cost nothing but their row in the target's pass."""
    return _worth(gains, speed, lambda count: _added(verify, rows, count))


def worth_an_alternate(gains: Sequence[float], rows: int, speed: float, verify: Cost) -> list[bool]:
    """The same for alternates. One that is kept takes a row in the next pass as well."""
    share_left = 1 - speed * _added(verify, rows, 1)
    return worth_a_row([gain * share_left for gain in gains], rows, speed, verify)


def _added(verify: Cost, rows: int, count: int) -> float:
    return max(verify(rows + count) - verify(rows), 0)


def _worth(gains: Sequence[float], speed: float, price: Cost) -> list[bool]:
    order = sorted(range(len(gains)), key=lambda index: -gains[index])
    profits = [
        gain - speed * price(count)
        for count, gain in enumerate(accumulate((gains[index] for index in order), initial=0.0))
    ]
    chosen = set(order[: profits.index(max(profits))])
    return [index in chosen for index in range(len(gains))]
