"""A captured step on its way back from the device, and what the host makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from specstep.core.scheduled import ScheduledRequests, Stopwatch
from specstep.core.step import Draft
from specstep.core.tree import Path, join_paths
from specstep.drafter.slot_drafter import Asked
from specstep.executor.device_step import Board, Shape, report_widths
from specstep.ops.sampling.interface import SamplingKernels, TopLogprobs
from specstep.sampler.logprobs import PendingLogprobs, to_host
from specstep.sampler.slot_options import Seated
from specstep.sampler.state import Outcome, SampleState, TargetProbs, error_of


@dataclass(eq=False)
class Seat:
    """A request that has a slot.

    Attributes:
        options: The request, and how it is sampled.
        asked: What it was last asked for, until the host has the answer.
        is_taken: False once the request has ended or made way.
    """

    options: Seated
    asked: Asked | None = None
    is_taken: bool = True


@dataclass
class ReadState(SampleState):
    """A `SampleState` whose outcomes the host has already."""

    read: list[Outcome] = field(default_factory=list)

    def read_outcomes(self) -> list[Outcome]:
        """Returns `read`."""
        return self.read


class DeviceTimes(Stopwatch):
    """A step's times as its device has measured them. `lap` gives the target's, or 0 if unknown."""

    def __init__(self, passes: list[tuple[int, float]], seconds: float) -> None:
        super().__init__()
        self.passes, self._seconds = passes, seconds

    def lap(self, rows: int = 0, num_passes: int = 1) -> float:
        """Returns the seconds of the target's pass and of verification."""
        return self._seconds


def read_drafts(chain: Sequence[int], side: Sequence[int]) -> tuple[list[int], list[Path]]:
    """Takes the padding off a slot's chain, and off its side drafts' paths laid end to end."""
    starts = range(0, len(side), len(chain) or 1)
    paths = [tuple(_unpadded(side[start : start + len(chain)])) for start in starts]
    return _unpadded(chain), list(filter(None, paths))


def _unpadded(tokens: Sequence[int]) -> list[int]:
    return [token for token in tokens if token >= 0]


def _fetch(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_cpu else to_host(tensor)


class Flight:
    """Copies all that the next replay will overwrite, without waiting.

    Attributes:
        scheduled: The step's requests.
        plan: Its plan.
        slots: By slot, each seat that is in it, and what it was asked for.
        failures: By slot and row, why the hook left a row without a token.
        marks: Before drafting, after it, and at the end.
        is_timed: False if the step also captured a graph.
    """

    def __init__(
        self,
        scheduled: ScheduledRequests,
        slots: dict[int, tuple[Seat, Asked]],
        shape: Shape,
        board: Board,
        failures: dict[int, dict[int, str]],
    ) -> None:
        self.scheduled, self.plan, self.slots = scheduled, scheduled.plan, slots
        self.shape, self.failures, self.is_timed = shape, failures, True
        self.marks: list[Any] = []
        self._report, self._dissent = _fetch(board.report), _fetch(board.dissent)
        self._scores = TopLogprobs(*map(_fetch, board.scores))
        self._logits, self._draft_logits = (
            board.logits[-1].clone(),
            board.proposal.logits[0].clone(),
        )
        self._raw_logits = self._logits
        if any(seat.options.request.return_generation_logits for seat, _ in slots.values()):
            self._raw_logits = board.logits[0].clone()

    @property
    def dissent(self) -> list[int]:
        """See `Board.dissent`."""
        return self._dissent.tolist() if self.shape.drafting.passes else []

    def read(
        self, kernels: SamplingKernels, is_drawn: bool
    ) -> tuple[ReadState, list[tuple[int, int]]]:
        """Gives the requests that are still there their drafts, once the device has got that far.

        Returns:
            Their state for `update_requests`, and how much the target and the draft have cached.
        """
        seats = {slot: each for slot, each in self.slots.items() if each[0].is_taken}
        requests = [seat.options.request for seat, _ in seats.values()]
        state = ReadState(replace(self.scheduled, generation_requests=requests), requests)
        edges = list(pairwise(accumulate(report_widths(self.shape.drafting), initial=0)))
        reports, cached = self._report.tolist(), []
        for slot, (seat, asked) in seats.items():
            request, plan = seat.options.request, seat.options.plan
            counts, tokens, rows, chain, side = (reports[slot][a:b] for a, b in edges)
            status, num_kept, first_row, num_cached, num_read = counts
            chain, paths = read_drafts(chain, side)
            drafts, parents = join_paths(chain, paths) if paths else (chain, None)
            has_logits = is_drawn and asked.is_drawing and chain
            request.draft = Draft(
                drafts,
                self._draft_logits[slot, : len(chain)] if has_logits else None,
                parents,
                is_predicted=bool(asked.copy and asked.copy.is_prediction),
                is_copied=asked.copy is not None,
            )
            own = slice(first_row, first_row + len(chain) + 1)
            probs = TargetProbs(kernels, self._logits, own, plan.filters)
            request.py_target_probs = state.target_probs[request] = probs
            if request.return_generation_logits:
                state.generation_logits[request] = self._raw_logits[first_row:]

            outcome = Outcome(_unpadded(tokens))
            taken = rows[: len(outcome.tokens)]
            outcome.side_path = tuple(row - 1 for row in taken if row > len(chain))
            if (count := plan.params.logprobs) is not None:
                scores = PendingLogprobs(self._scores, slot * len(tokens), count)
                outcome.logprobs = scores.read(len(taken))
            outcome.error = error_of(status, self.failures.get(slot, {}).get(rows[num_kept]))
            state.read.append(outcome)
            cached.append((num_cached, num_read))
        return state, cached

    @cached_property
    def seconds(self) -> tuple[float, float]:
        """The device's time in the draft and in the target, once it has got that far."""
        draft, target = (start.elapsed_time(end) / 1000 for start, end in pairwise(self.marks))
        return draft, target

    def times(self, in_one_pass: bool) -> DeviceTimes:
        """Returns those times as a budget takes them."""
        draft, target = self.seconds
        passes = min(self.shape.drafting.passes, 1) if in_one_pass else self.shape.drafting.passes
        rows = sum(1 + a.order.num_side for _, a in self.slots.values() if a.is_drawing)
        if not self.is_timed:
            return DeviceTimes([], 0.0)
        return DeviceTimes([(rows, draft / passes)] if passes else [], target)
