"""Keeps ranks in lockstep when their samplers do not agree."""

import operator
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from torch import Tensor

from specstep.core.errors import RankError
from specstep.core.request import LlmRequest
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import Draft, Proposal
from specstep.ops.sampling.interface import DraftSample
from specstep.ranks.communicator import Communicator
from specstep.sampler.randomness import GlobalGenerator
from specstep.sampler.state import Outcome

_GENERATOR = "the generator's state"


class RankGuard:
    """Compares drafts, new tokens and the generator between ranks, and adopts rank 0's.

    Every comparison is a collective call.

    Attributes:
        size: The number of ranks.
        strict: Whether a mismatch raises `RankError` instead.
        mismatches: The comparisons that have failed.
        seconds: The time that all comparisons have taken, waiting for other ranks included.
    """

    def __init__(
        self, communicator: Communicator, generator: GlobalGenerator, strict: bool
    ) -> None:
        self.size = communicator.size
        self.strict = strict
        self.mismatches, self.seconds = 0, 0.0
        self._communicator = communicator
        self._generator = generator
        self._step = 1

    def agree_on_draws(
        self, requests: Sequence[LlmRequest], sample: DraftSample, candidates: list[Any]
    ) -> DraftSample:
        """Returns rank 0's new drafts and its confidence in them, and adopts its `candidates`."""
        tokens, confidence = sample
        ranks, (first, candidates[:]) = self._compare(
            "a draft token", requests, tokens.tolist(), (confidence.tolist(), candidates)
        )
        return DraftSample(
            tokens.new_tensor(ranks[0]) if ranks else tokens, confidence.new_tensor(first)
        )

    def agree_on_drafts(self, scheduled: ScheduledRequests) -> None:
        """Makes the proposal rank 0's."""
        requests, drafts = scheduled.all_requests(), list(scheduled.proposal.drafts)
        mine = [(_listed(draft.tokens), draft.parents) for draft in drafts]
        ranks, _ = self._compare("the drafts", requests, mine)
        if ranks is None:
            return
        rows = _disputed(ranks)
        shared = self._communicator.broadcast([_copy_to_host(drafts[row].logits) for row in rows])
        for row, logits in zip(rows, shared, strict=True):
            own, (tokens, parents) = drafts[row], ranks[0][row]
            logits = None if logits is None or own.logits is None else logits.to(own.logits.device)
            drafts[row] = own._replace(tokens=tokens, logits=logits, parents=parents, drawn=())
            requests[row].num_disputes += 1
        scheduled.proposal = Proposal(drafts)

    def note_adopted_drafts(self, dissent: list[int]) -> None:
        """Counts a step whose devices have adopted rank 0's drafts, given who had others."""
        if any(dissent):
            self._report("the drafts", dissent)

    def agree_on_outcomes(
        self, requests: Sequence[LlmRequest], outcomes: list[Outcome]
    ) -> list[Outcome]:
        """Returns rank 0's outcomes, except that a request that failed anywhere fails here too."""
        mine = [
            None
            if outcome.error
            else (_listed(request.draft.tokens), request.draft.parents, outcome.tokens)
            for request, outcome in zip(requests, outcomes, strict=True)
        ]
        ranks, _ = self._compare("the new tokens", requests, mine)
        self._step += 1
        if ranks is None:
            return outcomes
        everyone = self._communicator.all_gather(outcomes)
        agreed = list(everyone[0])
        for row in _disputed(ranks):
            values = [rank[row] for rank in ranks]
            if None in values:
                agreed[row] = _as_failure([rank[row] for rank in everyone])
            elif any(value[:2] != values[0][:2] for value in values):
                chains = [list(Draft(tokens, None, parents).chain) for tokens, parents, _ in values]
                agreed[row] = _up_to_disputed_draft(agreed[row], chains)
                requests[row].draft = Draft(chains[0])
                requests[row].num_disputes += 1
        return agreed

    def _compare(
        self, what: str, requests: Sequence[LlmRequest], values: list[Any], note: Any = None
    ) -> tuple[list[list[Any]] | None, Any]:
        """Returns each rank's values if any differ or one is `None`, and rank 0's `note`."""
        start = time.perf_counter()
        sequences = [request.token_hash for request in requests]
        mine = (what, sequences, self._generator.digest(), values)
        reports, notes = zip(*self._communicator.all_gather((mine, note)), strict=True)
        self.seconds += time.perf_counter() - start
        if reports.count(mine) == len(reports) and None not in values:
            return None, notes[0]
        if others := _dissenters([report[:2] for report in reports]):
            raise RankError(
                f"at step {self._step}, {others} running other requests than rank 0: "
                "their prompts, their number or their order differ"
            )

        ranks = [report[3] for report in reports]
        digests = [report[2] for report in reports]
        for row in _disputed(ranks):
            if None not in (column := [rank[row] for rank in ranks]):
                self._report(f"{what} of request {requests[row].request_id}", column)
                break
        else:
            if len(set(digests)) > 1:
                self._report(_GENERATOR, digests)
        if len(set(digests)) > 1:
            self._generator.restore(self._communicator.broadcast(self._generator.snapshot()))
        return ranks, notes[0]

    def _report(self, what: str, by_rank: list[Any]) -> None:
        self.mismatches += 1
        message = f"at step {self._step}, {_dissenters(by_rank)} at odds with rank 0 over {what}"
        if self.strict:
            raise RankError(message)
        if self.mismatches == 1 and self._communicator.rank == 0:
            warnings.warn(
                f"{message}. All ranks adopt rank 0's values; later mismatches are only counted.",
                RuntimeWarning,
                stacklevel=2,
            )


def _listed(drafts: Sequence[int] | Tensor) -> list[int]:
    return drafts.tolist() if isinstance(drafts, Tensor) else list(map(int, drafts))


def _copy_to_host(logits: Tensor | None) -> Tensor | None:
    """Copies a view, which would otherwise be pickled with all of its buffer."""
    return None if logits is None else logits.detach().to("cpu", copy=True)


def _disputed(ranks: list[list[Any]]) -> list[int]:
    """Lists the requests for which the ranks' values differ or are missing."""
    columns = enumerate(zip(*ranks, strict=True))
    return [row for row, c in columns if None in c or c.count(c[0]) < len(c)]


def _dissenters(by_rank: list[Any]) -> str:
    ranks = [str(rank) for rank, value in enumerate(by_rank) if value != by_rank[0]]
    if len(ranks) > 1:
        return f"ranks {', '.join(ranks)} are"
    return f"rank {ranks[0]} is" if ranks else ""


def _as_failure(by_rank: list[Outcome]) -> Outcome:
    """Returns the first rank's failure. The request ends, so no cache has to match its tokens."""
    rank, outcome = next((rank, o) for rank, o in enumerate(by_rank) if o.error)
    if all(other.error for other in by_rank):
        return outcome
    return replace(outcome, error=f"on rank {rank}, {outcome.error}")


def _up_to_disputed_draft(outcome: Outcome, drafts: list[list[int]]) -> Outcome:
    """Cuts an outcome after the chain that every rank has fed, and one more token.

    A step's last token is never taken to be cached, so the loop's usual truncation then removes
    all that the ranks cached differently.
    """
    columns = (len(set(column)) == 1 for column in zip(*drafts, strict=False))
    count = len(list(takewhile(operator.truth, columns))) + 1
    count = min(count, len(outcome.tokens) - len(outcome.side_path))
    tokens, logprobs = outcome.tokens[:count], outcome.logprobs[:count]
    return replace(outcome, tokens=tokens, logprobs=logprobs, side_path=())
