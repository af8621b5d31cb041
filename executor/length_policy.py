"""The arithmetic of choosing draft lengths: functions of chances and costs alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specstep.core.step import Cost, Prices

# Estimates are noisy, so a plan must beat plain decoding by this factor.
_MARGIN = 1.02
# With a lower chance for the first draft, no cost is to blame if drafting does not pay.
_LOW_CHANCE = 0.25
# The share of tokens that each doubling of the side drafts adds, as measured for 12 of them.
_SIDE_GAIN = 0.07

SKIP_REASONS = (
    *("low_acceptance", "slow_draft", "costly_rows", "catching_up"),
    *("nothing_to_copy", "no_room", "switched_off", "timing_plain"),
)
"""Why a request gets no drafts in a step. The manual describes each."""


@dataclass(frozen=True, slots=True)
class Option:
    """The drafts that one request could get.

    Attributes:
        gains: For each draft, the chance that it and all before it are accepted.
        runs_model: Whether each draft costs a row in a pass of the draft model.
        entry_seconds: What drafting at all adds to this step.
        in_one_pass: Whether only the first draft costs that row.
    """

    gains: Sequence[float]
    runs_model: bool
    entry_seconds: float = 0.0
    in_one_pass: bool = False


class Lengths(NamedTuple):
    """Draft lengths, one for each option, and the tokens a second that they should give."""

    lengths: list[int]
    speed: float


def plan_lengths(options: Sequence[Option], rows: int, verify: Cost, draft: Cost) -> Lengths:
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
        if options[index].runs_model and not (depth and options[index].in_one_pass):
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
    return Lengths(lengths, best_speed if best_count else plain_speed)


def plan_side_drafts(most: int, count: int, passes: int, prices: Prices) -> int:
    """Chooses how many side drafts each tree gets, before any draft has been seen.

    Args:
        most: The limit.
        count: The trees.
        passes: The draft model's, each but the first of which runs the side drafts too.
        prices: With the rows of the chains.
    """

    def speed(size: int) -> float:
        drafting = prices.draft(count) + (passes - 1) * prices.draft(count * (1 + size))
        seconds = prices.verify(prices.rows + count * size) + drafting
        return (1 + _SIDE_GAIN * math.log2(1 + size)) / seconds / (_MARGIN if size else 1)

    return max([0, *(min(2**power, most) for power in range(2, 7))], key=speed)


def explain_skips(options: Sequence[Option], rows: int, verify: Cost, draft: Cost) -> list[str]:
    """Names for each option what weighs most against its first draft.

    Args:
        options: Those that got no drafts. Each offers at least one.
        rows: The rows of the target's pass as it was planned.
        verify: The seconds of a target pass, by rows.
        draft: The seconds of a draft pass, by rows.
    """
    count = len(options)
    row, drafting = (verify(rows + count) - verify(rows)) / count, draft(count) / count
    reasons = []
    for option in options:
        costs = {
            "costly_rows": row,
            "slow_draft": drafting * option.runs_model,
            "catching_up": option.entry_seconds,
        }
        is_unlikely = option.gains[0] < _LOW_CHANCE
        reasons.append("low_acceptance" if is_unlikely else max(costs, key=costs.__getitem__))
    return reasons
