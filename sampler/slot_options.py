"""The host's side of sampling in slots: the options on their way in, and the hook."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from specstep.core.request import LlmRequest
from specstep.core.tree import Path
from specstep.models.capture import lasting_zeros
from specstep.models.slots import Slots
from specstep.ops.sampling.interface import Column, Entry, Rule, Table, ids_on
from specstep.sampler.logprobs import scoring_filters
from specstep.sampler.plan import RequestPlan
from specstep.sampler.row_editor import RowEditor
from specstep.sampler.slot_edits import Edits, seat_edits
from specstep.sampler.slot_sampler import Needs, SlotSampler
from specstep.sampler.strategy import NO_FILTERS
from specstep.sampler.torch_sampler import TorchSampler

_UNUSED = Entry(NO_FILTERS, 0)


class Seated(NamedTuple):
    """A request whose options are in a slot.

    Attributes:
        request: The request.
        plan: Its options.
        edits: Those that the device applies.
        editor: Applies the others in the hook, if there are any.
    """

    request: LlmRequest
    plan: RequestPlan
    edits: Edits
    editor: RowEditor | None

    @property
    def waits(self) -> bool:
        """Whether the host must have all its tokens before it plans a step.

        Under a ratio test a seeded text depends on the drafts, and they on what the host knew.
        """
        is_seeded = self.plan.params.seed is not None
        return self.editor is not None or (is_seeded and self.plan.rule >= Rule.REJECTION)


class SlotOptions:
    """Gives the slots what a `TorchSampler` knows of their requests.

    Attributes:
        key: `[1]` int64, the step's Philox key. It is drawn outside the graphs.
    """

    def __init__(self, sampler: TorchSampler, slots: Slots, vocab: int) -> None:
        self._sampler, self._slots, self._vocab = sampler, slots, vocab
        self.kernels = sampler.kernels_on(slots.device)
        self.key = lasting_zeros([1], torch.int64, slots.device)
        slots.array("hash")
        for name in ("entries", "scoring"):
            slots.array(name, len(Column), dtype=torch.int32)

    def seat(self, slot: int, request: LlmRequest) -> Seated:
        """Fills a slot that has been cleared."""
        slots, plan = self._slots, self._sampler.plan_of(request)
        slots.write("hash", slot, [(request.token_hash + 2**63) % 2**64 - 2**63])
        if not plan.may_edit:
            return Seated(request, plan, Edits(), None)
        editor = plan.editor(request, self._vocab, slots.device)
        edits = seat_edits(slots, slot, request, editor)
        has_code = request.grammar is not None or plan.params.logits_processor is not None
        has_words = editor.fixed.bad_words is not None and not edits.bad_words
        return Seated(request, plan, edits, editor if has_code or has_words else None)

    def needs(self, seats: Sequence[Seated | None]) -> Needs:
        """Sums up the options of a step's slots."""
        own = [seat for seat in seats if seat]
        rules = {seat.plan.rule for seat in own}
        wanted = [n for seat in own if (n := seat.plan.params.logprobs) is not None]
        count = max(wanted, default=0)
        count = min(count and 1 << (count - 1).bit_length(), self._vocab)
        entries = [seat.plan.entry(0, 0, 0) if seat else _UNUSED for seat in seats]
        return Needs(
            replace(Table.pack(entries, torch.device("cpu")), words=cast(Any, None)),
            Edits(*map(any, zip(*(seat.edits for seat in own), strict=True))),
            Rule.COUPLED in rules,
            rules != {Rule.GREEDY},
            any(seat.plan.rule != Rule.GREEDY and not seat.plan.needs_key for seat in own),
            any(seat.editor for seat in own),
            count if wanted else None,
        )

    def write(
        self, seats: Sequence[Seated | None], depth: int, draft_logits: Sequence[Tensor | None]
    ) -> None:
        """Draws a step's key, and writes its entries.

        Args:
            seats: By slot, or `None` for one that is not in the step.
            depth: The width of the chains.
            draft_logits: By slot, the `[drafts, vocab]` that its chain will be drawn from, if any.
        """
        plans = [seat.plan for seat in seats if seat]
        key, streams = self._sampler.draw_noise(plans, self._slots.device)
        self.key.copy_(key)
        entries, each_stream = [], iter(streams)
        for slot, (seat, rows) in enumerate(zip(seats, draft_logits, strict=True)):
            place = () if rows is None else (rows.stride(0), rows.data_ptr())
            drafts = (0, slot * depth, *place)
            entries.append(seat.plan.entry(0, next(each_stream), 0, *drafts) if seat else _UNUSED)
        self._write("entries", entries)
        if any(plan.params.logprobs is not None for plan in plans):
            self._write("scoring", [_scoring(seat.plan) if seat else _UNUSED for seat in seats])

    def _write(self, name: str, entries: Sequence[Entry]) -> None:
        self._slots.array(name)[: len(entries)] = Table.pack(entries, self._slots.device).words


def _scoring(plan: RequestPlan) -> Entry:
    is_processed = plan.params.logprobs_mode == "processed"
    return Entry(scoring_filters(plan), first_row=int(is_processed))


@dataclass(frozen=True)
class Hook:
    """Runs grammars and processors on the target's logits, before they are verified.

    Attributes:
        logits: `[rows, vocab]`, after the device's edits.
        first_rows: `[slots]`, each root's row.
        chain: `[slots, depth]`.
    """

    sampler: SlotSampler
    logits: Tensor
    first_rows: Tensor
    chain: Tensor
    max_seq_len: int

    def edit(
        self, slot: int, seat: Seated, first_row: int, drafts: list[int], side: Sequence[Path]
    ) -> dict[int, str]:
        """Edits one slot's rows, and says by row why any was left without a token."""
        request, plan, editor, failures = seat.request, seat.plan, seat.editor, dict[int, str]()
        assert editor

        def edit(row: int, count: int, path: Sequence[int], reached: bool) -> None:
            rows, first = self.logits[first_row + row :][:count], len(path) + 1 - count
            tokens = ids_on(rows.device, path)
            if not seat.edits.bad_words:
                editor.ban_words(request, rows, tokens, first)
            failed = editor.run_code(request, rows, path, first, reached or not plan.edits_in_order)
            failures.update({row + index: cause for index, cause in failed.items()})

        def keeps(count: int) -> bool:
            counts = torch.zeros_like(self.first_rows)
            counts[slot].fill_(count)
            tested = (self.logits, self.first_rows, self.chain, counts, counts < 0)
            is_kept = int(self.sampler.verify_chains(*tested)[slot, 1]) == count
            return is_kept and not request.ends_with(drafts[:count], self.max_seq_len)

        plan.edit_chain(
            len(drafts) + 1,
            lambda first, end, reached: edit(first, end - first, drafts[: end - 1], reached),
            keeps,
        )
        # Depth first, so that a grammar seldom has to go back.
        for node in sorted(range(len(side)), key=side.__getitem__):
            edit(len(drafts) + 1 + node, 1, side[node], False)
        return failures
