"""The device's side of a step. Its stages read and write only the slots and a `Board`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from specstep.drafter.slot_drafter import SlotDrafter
from specstep.drafter.slot_drafting import Drafting, SlotDrafting, SlotProposal
from specstep.models.capture import lasting_zeros
from specstep.models.graphs import Bucket
from specstep.models.slots import RECENT, Order, Rows, State, count_tokens, lay_out, steps
from specstep.ops.backend import RaggedBatch
from specstep.ops.sampling.interface import TopLogprobs
from specstep.ranks.communicator import Communicator
from specstep.sampler.slot_sampler import Needs, SlotSampler, SlotVerdict

Pass: TypeAlias = Callable[[Tensor, RaggedBatch, Tensor], tuple[Tensor, Mapping[int, Tensor]]]
"""From token ids, their batch and the wanted rows to logits and any hidden states."""

_PAST_EVERY_END = 2**30


class Shape(NamedTuple):
    """All that a step's launches depend on. `rows` is the target's pass."""

    rows: Bucket
    drafting: Drafting
    needs: Needs


class Workspace:
    """Memory that the steps of every shape share, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[str, Tensor] = {}

    def take(self, name: str, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Returns a tensor with any content. Earlier ones keep a buffer that has been outgrown."""
        size = torch.Size(shape).numel()
        if name not in self._buffers or len(self._buffers[name]) < size:
            capacity = 1 << max(size - 1, 0).bit_length()
            self._buffers[name] = lasting_zeros([capacity], dtype, self._device)
        return self._buffers[name][:size].view(shape)


class Report(NamedTuple):
    """What the host reads of a slot after a step: tensors by slot, or one slot's numbers.

    Attributes:
        counts: The `Status`, the drafts kept, the root's row of the logits, and how many
            positions the target and the draft have cached.
        tokens, rows: See `SlotVerdict`.
        chain, side: See `SlotProposal`.
    """

    counts: Tensor
    tokens: Tensor
    rows: Tensor
    chain: Tensor
    side: Tensor


@dataclass(frozen=True)
class Board:
    """What one stage leaves for the next, and the last for the host.

    Attributes:
        proposal: The drafts.
        logits: `[1 or 2, rows, vocab]`, the target's: raw, and then edited.
        states: `[rows, width]`, what a head reads of them.
        first_rows: `[slots]`, each root's row.
        dissent: `[ranks]`, not 0 for a rank whose own drafts differed from rank 0's.
        report: `[slots, columns]`, the parts of a `Report` side by side.
        scores: By slot and token, if any are wanted.
    """

    proposal: SlotProposal
    logits: Tensor
    states: Tensor
    first_rows: Tensor
    dissent: Tensor
    report: Tensor
    scores: TopLogprobs

    @classmethod
    def take(cls, space: Workspace, shape: Shape, vocab: int, width: int, ranks: int) -> "Board":
        """Lays a board out for a shape of step."""
        (rows, count, _), (depth, passes, num_side, *_), needs = shape
        floats, ints = (partial(space.take, dtype=each) for each in (torch.float32, torch.int32))
        scored = 0 if needs.num_logprobs is None else count * (depth + 1)
        top = 1 + (needs.num_logprobs or 0)
        return cls(
            SlotProposal(
                space.take("chain", count, depth),
                space.take("side", count, num_side, depth),
                floats("draft logits", 1 + any(needs.edits), count, passes, vocab),
            ),
            floats("logits", 1 + needs.changes_logits, rows, vocab),
            floats("states", rows, width),
            space.take("first rows", count),
            space.take("dissent", ranks),
            space.take("report", count, sum(report_widths(shape.drafting))),
            TopLogprobs(ints("ids", scored, top), floats("top", scored, top), ints("rank", scored)),
        )

    def tensors(self) -> list[Tensor]:
        """Lists them all."""
        own = (self.logits, self.states, self.first_rows, self.dissent, self.report)
        return [*vars(self.proposal).values(), *own, *self.scores]


def report_widths(drafting: Drafting) -> list[int]:
    """Gives the columns of each part of a `Report`."""
    depth = drafting.depth
    return [5, depth + 1, depth + 1, depth, drafting.num_side * depth]


class DeviceStep:
    """The stages of one shape of step: `draft`, `run` and `verify`. None of them waits.

    Args:
        shape: The step's.
        state: The slots'.
        board: For that shape.
        run_pass: The target's.
        drafter: Has any draft model.
        sampler: For the same slots.
        ranks: All of them adopt rank 0's drafts and verdict, so their slots stay equal.
    """

    def __init__(
        self,
        shape: Shape,
        state: State,
        board: Board,
        run_pass: Pass,
        drafter: SlotDrafter,
        sampler: SlotSampler,
        ranks: Communicator,
    ) -> None:
        self.shape, self.state, self.board, self.sampler = shape, state, board, sampler
        self._run_pass, self._model, self._ranks = run_pass, drafter.model, ranks
        agree = partial(_adopt, ranks, board.dissent)
        self._draft = SlotDrafting(
            shape.drafting, state, board.proposal, drafter.model, sampler, drafter.is_drawn, agree
        )

    @property
    def has_drafting(self) -> bool:
        """Whether `draft` has anything to do."""
        return self.shape.drafting != Drafting()

    def draft(self) -> None:
        """Fills the proposal."""
        if self._ranks.size > 1:
            self.board.dissent.zero_()
        self._draft()

    def run(self, run_pass: Pass | None = None) -> None:
        """Runs the target, or `run_pass` in its place, on the drafts and edits its logits."""
        state, board, proposal = self.state, self.board, self.board.proposal
        missing = (state["length"] - state["cached"]) * self._is_running()
        counts, side = missing + count_tokens(proposal.chain), proposal.side_drafts()
        rows = lay_out(
            state, "pages", self.shape.rows, state["cached"], counts, proposal.chain, side
        )
        board.first_rows.copy_(rows.pick(rows.starts + missing - 1))
        wanted = steps(len(rows.slots), counts)
        logits, hidden = (run_pass or self._run_pass)(rows.token_ids, rows.batch, wanted)
        # Padding is undefined, and would hide whether a replay gives the same bits.
        is_real, zero = rows.is_real[:, None], logits.new_zeros(())
        torch.where(is_real, logits, zero, out=board.logits[0])
        if len(board.logits) > 1:
            self.sampler.edit(logits, rows.slots, self._paths(rows))
            torch.where(is_real, logits, zero, out=board.logits[1])
        if self._model and self._model.state_width:
            torch.where(is_real, self._model.read_pass(state, rows, hidden), zero, out=board.states)

    def verify(self) -> None:
        """Verifies the drafts, shows the verdict to the draft, and moves the slots on."""
        board, proposal, sampler = self.board, self.board.proposal, self.sampler
        drafts = (proposal.chain, proposal.side_drafts())
        is_running = self._is_running()
        own = sampler.verify(board.logits[-1], board.first_rows, is_running, *drafts)
        if self.shape.needs.num_logprobs is not None:
            scores = sampler.score(board.logits, board.first_rows, own)
            for kept, score in zip(board.scores, scores, strict=True):
                kept.copy_(score)
        self._advance(self._agreed(own), is_running)
        cached = self.state["cached"]
        counts = (own.status, own.num_kept, board.first_rows, cached)
        stacked = torch.stack((*counts, self.state.get("num_read", cached)), dim=1)
        parts = Report(stacked, own.tokens, own.rows, proposal.chain, proposal.side.flatten(1))
        torch.cat(parts, dim=1, out=board.report)

    def _is_running(self) -> Tensor:
        return self.state["length"] < Order.of(self.state).end

    def _paths(self, rows: Rows) -> Tensor:
        """Gives `[rows, depth]`, the drafts up to and with each row."""
        chain, side = self.board.proposal.chain, self.board.proposal.side
        paths = chain[rows.slots]
        if rows.nodes is not None:
            paths = side[rows.slots, rows.nodes.clamp(min=0)].where(rows.nodes[:, None] >= 0, paths)
        return paths.where(steps(chain.shape[1], chain) < rows.depths[:, None], -1)

    def _agreed(self, own: SlotVerdict) -> SlotVerdict:
        if self._ranks.size == 1:
            return own
        joined = torch.cat((own.num_kept[:, None], own.tokens, own.rows), dim=1)
        first = _gather(self._ranks, joined)[:, 0].long()
        return SlotVerdict(own.status, first[:, 0], *first[:, 1:].chunk(2, dim=1))

    def _advance(self, verdict: SlotVerdict, is_running: Tensor) -> None:
        state, board, counts = self.state, self.board, count_tokens(verdict.tokens)
        has_trees = self.shape.drafting.num_side
        on_chain = (verdict.num_on_chain if has_trees else verdict.num_kept).minimum(counts - 1)
        if self._model:
            is_drawn = (order := Order.of(state)).is_reading * (order.copies_at == 0)
            num_fed = on_chain.minimum(count_tokens(board.proposal.chain) - 1).clamp(min=0)
            rows = (board.first_rows[:, None] + verdict.rows).clamp(max=len(board.states) - 1)
            self._model.observe(state, board.states[rows], counts, num_fed * is_drawn)
        self.sampler.advance(verdict.tokens)
        line = torch.cat((state["recent"], verdict.tokens), dim=1)
        torch.gather(line, 1, counts[:, None] + steps(RECENT, counts), out=state["recent"])
        has_tokens = counts > 0
        torch.where(has_tokens, state["length"] + on_chain, state["cached"], out=state["cached"])
        # One without a token has failed, and the next step may have too few rows to repeat it.
        state["length"].add_(counts.where(has_tokens, is_running * _PAST_EVERY_END))


def _gather(ranks: Communicator, own: Tensor) -> Tensor:
    """Turns `[slots, ...]` tokens into every rank's `[slots, ranks, n]`, which float32 holds."""
    part = own.reshape(len(own), -1).float()
    widths: Sequence[int] = [part.shape[1]] * ranks.size
    return ranks.gather_columns(part, widths).unflatten(1, (ranks.size, -1))


def _adopt(ranks: Communicator, dissent: Tensor, own: Tensor) -> Tensor:
    if ranks.size == 1:
        return own
    every = _gather(ranks, own)
    dissent |= (every != every[:, :1]).any(2).any(0)
    return every[:, 0].long().view_as(own)
