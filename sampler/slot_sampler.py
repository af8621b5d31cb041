"""Draws, ranks and verifies for all slots at once, with the kernels' tables written on the device.

A slot's `entries` row comes from the host with its options, and `hash` is that of its tokens.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from specstep.models.slots import SideDrafts, State, count_tokens, steps
from specstep.ops.sampling import philox
from specstep.ops.sampling.interface import (
    Column,
    Drafts,
    Flag,
    Rule,
    SamplingKernels,
    Status,
    Table,
    TopLogprobs,
)
from specstep.sampler.candidates import NOISY_WIDTH
from specstep.sampler.slot_edits import Edits, add_counts, edit_rows

_CONTEXT = slice(Column.CONTEXT_LOW, Column.CONTEXT_HIGH + 1)


class Needs(NamedTuple):
    """What the options of a step's requests add to its work.

    Attributes:
        table: The promises of their `Table`, without its words.
        edits: The kinds of edits.
        is_coupled: Whether any draws with noise that its drafts can know.
        is_random: Whether any draws at all.
        is_seeded: Whether any draws by a seed. The others have a new key in each step, and so
            can do without the hash of their tokens.
        has_hook: Whether the host edits any one's logits.
        num_logprobs: The likeliest tokens to score, or `None` if none is to be scored.
    """

    table: Table
    edits: Edits
    is_coupled: bool
    is_random: bool
    is_seeded: bool
    has_hook: bool
    num_logprobs: int | None

    @property
    def changes_logits(self) -> bool:
        """Whether the logits that are verified may differ from the raw ones."""
        return self.has_hook or any(self.edits)


class SlotVerdict(NamedTuple):
    """What the target keeps and adds, as int64.

    Attributes:
        status: `[slots]`, a `Status`.
        num_kept: `[slots]`, the drafts kept.
        tokens: `[slots, depth + 1]`, those drafts and the next token.
        rows: `[slots, depth + 1]`, which of its slot's rows of logits each came from.
    """

    status: Tensor
    num_kept: Tensor
    tokens: Tensor
    rows: Tensor

    @property
    def num_on_chain(self) -> Tensor:
        """`[slots]`, the drafts kept that are not side drafts."""
        places = 1 + steps(self.rows.shape[1] - 1, self.rows)
        return ((self.rows[:, 1:] == places) & (places <= self.num_kept[:, None])).sum(1)


@dataclass(frozen=True)
class SlotSampler:
    """The device's side of sampling, for one shape of step. `key` is `[1]`, and new in each."""

    kernels: SamplingKernels
    state: State
    key: Tensor
    needs: Needs

    def edit(self, rows: Tensor, slots: Tensor, paths: Tensor) -> None:
        """See `edit_rows`."""
        edit_rows(self.state, self.needs.edits, rows, slots, paths)

    def draft_table(self, is_drawn: bool) -> Table:
        """Returns the table for `draw`, in which each slot has the row of its number."""
        words = self._words(steps(len(self.state["entries"]), self.key))
        if not is_drawn:
            words[:, Column.RULE].fill_(Rule.GREEDY)
        return replace(self.needs.table, words=words)

    def draw(self, logits: Tensor, table: Table, earlier: Tensor) -> Tensor:
        """Returns `[slots]` drafts from `[slots, vocab]` edited logits, after `[slots, j]`."""
        return self.kernels.draw(logits, table, self.key, earlier).tokens

    def rank(self, logits: Tensor, paths: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Finds the best tokens after `[slots, forks, depth]` paths, as `find_candidates` does.

        Returns:
            `[slots, forks, n]` tokens, at least `count` if there are so many, and their weights.
        """
        shape, is_noisy = paths.shape[:2], self.needs.is_coupled
        count = min(max(count, NOISY_WIDTH) if is_noisy else count, logits.shape[1])
        words = self._after(paths, steps(len(logits), paths).view(shape), is_noisy)
        words.view(torch.float32)[:, Column.LOG_MIN_P].fill_(-math.inf)
        words.view(torch.float32)[:, Column.TOP_P].fill_(1)
        words[:, Column.TOP_K].zero_()
        table = Table(words, has_cut=False)
        top = self.kernels.logprobs(logits, table, paths.new_zeros(len(logits)), count)
        is_good = (top.ranks > 0)[:, None]
        tokens = top.token_ids[:, 1:].long().where(is_good, 0)
        logprobs = top.logprobs[:, 1:].where(is_good, -math.inf)
        weights = logprobs.exp()
        if is_noisy:
            scores = logprobs + philox.gumbels_at(table, self.key, tokens)
            lifted = (scores / table.floats(Column.SCALE)[:, None]).softmax(-1).nan_to_num(0)
            weights = lifted.where((table.ints(Column.RULE) == Rule.COUPLED)[:, None], weights)
        return tokens.view(*shape, count), weights.view(*shape, count)

    def knows_noise(self) -> Tensor:
        """Marks the slots with no random number left to draw, as `[slots]` bool."""
        return self.state["entries"][:, Column.RULE] <= Rule.COUPLED

    def verify_chains(
        self, logits: Tensor, first_rows: Tensor, chain: Tensor, num_drafts: Tensor, ends: Tensor
    ) -> Tensor:
        """Verifies the first `num_drafts` of each chain, and adds a token where `ends` is set."""
        words = self._words(first_rows)
        words[:, Column.NUM_DRAFTS] = num_drafts
        return self._verify(logits, words, chain, ends)

    def verify(
        self,
        logits: Tensor,
        first_rows: Tensor,
        is_running: Tensor,
        chain: Tensor,
        side: SideDrafts | None,
    ) -> SlotVerdict:
        """Verifies the chains, and goes on down the side drafts that the target's tokens equal.

        Args:
            logits: `[rows, vocab]` edited: for each slot its root, its chain and its side drafts.
            first_rows: `[slots]`, the roots' rows.
            is_running: `[slots]` bool.
            chain: `[slots, depth]`.
            side: Any side drafts.
        """
        num_drafts = count_tokens(chain)
        result = self.verify_chains(logits, first_rows, chain, num_drafts, is_running).long()
        rows = steps(chain.shape[1] + 1, chain).expand(len(chain), -1)
        verdict = SlotVerdict(result[:, 0], result[:, 1], result[:, 2:], rows)
        if side is None:
            return verdict
        nodes = (num_drafts + 1)[:, None] + steps(side.paths.shape[1], chain)
        side_rows = (first_rows[:, None] + nodes).clamp(max=len(logits) - 1)
        words = self._after(side.paths, side_rows, self.needs.is_random)
        after = self._verify(logits, words, chain[:, :0], side.depths.flatten() > 0)
        return _walk_down(verdict, side, after.long().view(*nodes.shape, -1), nodes)

    def score(self, logits: Tensor, first_rows: Tensor, verdict: SlotVerdict) -> TopLogprobs:
        """Scores the new tokens, with zeros where there is none.

        Args:
            logits: `[1 or 2, rows, vocab]`: raw, and then edited. The `first_row` of a slot's
                `scoring` entry says which, and its filters apply.
            first_rows: `[slots]`, the roots' rows.
            verdict: The step's.
        """
        scoring, size = self.state["scoring"], logits.shape[1]
        rows = (first_rows[:, None] + verdict.rows).clamp(max=size - 1)
        rows = rows + scoring[:, Column.FIRST_ROW, None] * (len(logits) - 1) * size
        words = scoring[:, None].repeat(1, rows.shape[1], 1).flatten(0, 1)
        words[:, Column.FIRST_ROW] = rows.flatten()
        tokens, n = verdict.tokens.flatten().contiguous(), self.needs.num_logprobs or 0
        ids, logprobs, ranks = self.kernels.logprobs(logits.flatten(0, 1), Table(words), tokens, n)
        is_scored = (ranks > 0)[:, None]
        return TopLogprobs(ids.where(is_scored, 0), logprobs.where(is_scored, 0), ranks)

    def advance(self, tokens: Tensor) -> None:
        """Takes `[slots, k]` new tokens into the hashes and the counts."""
        if self.needs.is_seeded:
            self.state["hash"].copy_(philox.extend_hashes(self.state["hash"], tokens))
        if self.needs.edits.penalties:
            add_counts(self.state["counts"], tokens)

    def _words(self, first_rows: Tensor) -> Tensor:
        words = self.state["entries"].clone()
        words[:, Column.FIRST_ROW] = first_rows
        words[:, _CONTEXT] = self.state["hash"].view(torch.int32).view(-1, 2)
        return words

    def _after(self, paths: Tensor, rows: Tensor, is_random: bool) -> Tensor:
        """Writes the entries of the plain steps that would follow `[slots, n, depth]` paths."""
        words = self.state["entries"][:, None].repeat(1, paths.shape[1], 1).flatten(0, 1)
        words[:, Column.FIRST_ROW] = rows.flatten()
        if is_random:
            hashes = philox.extend_hashes(self.state["hash"][:, None], paths)
            words[:, _CONTEXT] = hashes.flatten().view(torch.int32).view(-1, 2)
        return words

    def _verify(self, logits: Tensor, words: Tensor, chain: Tensor, ends: Tensor) -> Tensor:
        words[:, Column.FLAGS] |= ~ends * int(Flag.NO_BONUS)
        # The entries have the addresses of the draft's logits, which the step itself keeps.
        drafts = Drafts(chain.flatten(), chain.shape[1], [None] * len(words))
        return self.kernels.verify(logits, replace(self.needs.table, words=words), self.key, drafts)


def _walk_down(chains: SlotVerdict, side: SideDrafts, after: Tensor, nodes: Tensor) -> SlotVerdict:
    """Ends each verdict at the deepest side draft whose whole path the target has given.

    Args:
        chains: The verdict on the chains alone.
        side: The side drafts.
        after: `[slots, nodes, 3]`, the result of the plain step that follows each.
        nodes: `[slots, nodes]`, the row of each among its slot's.
    """
    places = chains.rows[:, None]
    is_on_chain, is_inside = places <= side.forks[..., None], places <= side.depths[..., None]

    def along_paths(on_chain: Tensor, by_node: Tensor) -> Tensor:
        on_side = by_node.gather(1, side.lines.flatten(1)).view_as(side.lines)
        return on_chain[:, None].where(is_on_chain, torch.cat((on_side[..., :1], on_side), dim=2))

    tokens = along_paths(chains.tokens, after[..., 2]).where(is_inside, -1)
    is_reached = ((tokens[..., :-1] == side.paths) | (side.paths < 0)).all(-1)
    is_reached &= (side.forks == chains.num_kept[:, None]) & (chains.status == Status.OK)[:, None]
    depths, best = (side.depths * is_reached).max(1)
    at, has_left = (steps(len(best), best), best), depths > 0
    return SlotVerdict(
        after[..., 0][at].where(has_left, chains.status),
        depths.where(has_left, chains.num_kept),
        tokens[at].where(has_left[:, None], chains.tokens),
        along_paths(chains.rows, nodes)[at].where(has_left[:, None], chains.rows),
    )
