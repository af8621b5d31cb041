"""Lays out one step's requests, drafts and rows for the verifying kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specstep.core.request import LlmRequest
from specstep.core.step import NO_DRAFT, Draft, Proposal
from specstep.core.token_hash import extend_hash
from specstep.core.tree import check_parents, paths_of
from specstep.ops.sampling.interface import (
    Drafts,
    Entry,
    Rule,
    ids_on,
)
from specstep.sampler.checks import check_rows, check_tensor, check_tokens
from specstep.sampler.plan import RequestPlan


@dataclass(slots=True)
class Slot:
    """A request that gets tokens in this step, or one of its side drafts, as a chain of none.

    Attributes:
        request: The request.
        plan: Its options.
        draft: Its drafts.
        first_row: The first of its `num_drafts + 1` rows of target logits.
        first_draft: Where its drafts start among the batch's.
        num_drafts: How many its chain has.
        path: A side draft's, which comes between the request's tokens and its row.
        failures: By row, why its own code left the row without a token.
        branches: By parent and token, the place of each of the request's side drafts among its
            drafts and among the batch's slots.
    """

    request: LlmRequest
    plan: RequestPlan
    draft: Draft
    first_row: int
    first_draft: int
    num_drafts: int
    path: Sequence[int] = ()
    failures: dict[int, str] = field(default_factory=dict)
    branches: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict)

    @property
    def rows(self) -> slice:
        """Its rows of the logits."""
        return slice(self.first_row, self.first_row + self.num_drafts + 1)

    @property
    def drafts(self) -> slice:
        """Its share of the batch's drafts."""
        return slice(self.first_draft, self.first_draft + self.num_drafts)


def lay_out(
    requests: Sequence[LlmRequest],
    proposal: Proposal,
    logits: Any,
    plan_of: Callable[[LlmRequest], RequestPlan],
) -> tuple["Batch", list[tuple[LlmRequest, int]]]:
    """Returns a step's batch, and the requests that score their prompt, with their first rows."""
    slots, prompts = [], []
    logits = check_rows('model_outputs["logits"]', logits)
    used = [0 if len(r.draft.tokens) else len(r.used_draft.tokens) for r in requests]
    counts = [request.num_logits for request in requests]
    if len(logits) < sum(counts) + sum(used):
        used = [0] * len(requests)
    end = first_draft = skipped = 0
    for request, draft, count, num_used in zip(
        requests, proposal.drafts, counts, used, strict=True
    ):
        # A loop that goes by `py_draft_tokens` runs used drafts again. Their rows are skipped.
        start, end, skipped = end + skipped, end + skipped + count, num_used
        if request.is_finished:
            continue
        if draft.parents is not None:
            check_parents(request.request_id, draft.parents, len(draft.tokens))
        if request.wants_prompt_logits:
            prompts.append((request, start))
        if not request.is_mid_prompt:
            first_row, k = end - len(draft.tokens) - 1, len(draft.chain)
            slots.append(Slot(request, plan_of(request), draft, first_row, first_draft, k))
            first_draft += k
    if len(logits) < end:
        raise ValueError(f'model_outputs["logits"] must have {end} rows, not {len(logits)}')
    for slot in [slot for slot in slots if slot.draft.parents is not None]:
        _add_side_slots(slots, slot, logits.shape[1])
    return Batch(slots, logits if len(logits) == end else logits[:end]), prompts


def _add_side_slots(slots: list[Slot], chain: Slot, vocab: int) -> None:
    """Adds the plain step that would follow each side draft.

    Its noise is keyed by its own path. No other draw that the output depends on has that context,
    so following it is exact however the tree was chosen.
    """
    request, plan, parents = chain.request, chain.plan, chain.draft.parents or ()
    tokens = check_tokens(_field_name(chain, "py_draft_tokens"), chain.draft.tokens, vocab)
    if plan.edits_in_order:  # Its processor must not see a row that gives no token.
        return
    paths = paths_of(tokens, parents)
    # Depth first, so that a grammar seldom has to go back.
    for node in sorted(range(chain.num_drafts, len(paths)), key=paths.__getitem__):
        chain.branches.setdefault((parents[node], tokens[node]), (node, len(slots)))
        slots.append(Slot(request, plan, NO_DRAFT, chain.first_row + 1 + node, 0, 0, paths[node]))


class Batch:
    """One verification's checked inputs. Building it changes nothing.

    Args:
        slots: The requests that get tokens, and then their side drafts.
        raw_logits: The target's `[rows, vocab]`.
    """

    def __init__(self, slots: list[Slot], raw_logits: Tensor) -> None:
        self.slots, self.raw_logits = slots, raw_logits
        self._draft_tokens = self._gather_draft_tokens()
        self._draft_logits = [self._checked_draft_logits(slot) for slot in slots]

    def edited_logits(self, is_owned: bool, keeps: Callable[[int, Tensor, int], bool]) -> Tensor:
        """Returns the target's rows after the requests' options, which nobody else will change.

        Args:
            is_owned: Whether the caller's logits can serve, where no option changes them.
            keeps: That of `RequestPlan.edit_chain`, after a slot's index and the logits.
        """
        editing = [index for index, slot in enumerate(self.slots) if slot.plan.edits(slot.request)]
        if not editing:
            return self.raw_logits if is_owned else self.raw_logits.clone()
        logits = _float_copy(self.raw_logits)
        for index in editing:
            slot = self.slots[index]
            edit = partial(self._edit, slot, logits)
            slot.plan.edit_chain(slot.num_drafts + 1, edit, partial(keeps, index, logits))
        return logits

    def pack(self, streams: Sequence[int]) -> tuple[list[Entry], Drafts]:
        """Builds the kernel's inputs, with each slot's stream for the call's key."""
        draft_logits = list(map(self._edited_draft_logits, self.slots, self._draft_logits))
        dtypes = {rows.dtype for rows in draft_logits if rows is not None}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        if dtypes:
            draft_logits = [rows if rows is None else rows.to(dtype) for rows in draft_logits]

        entries = []
        for slot, stream, rows in zip(self.slots, streams, draft_logits, strict=True):
            place = () if rows is None else (rows.stride(0), rows.data_ptr())
            drafts = (slot.num_drafts, slot.first_draft, *place)
            context = extend_hash(slot.request.token_hash, slot.path)
            entries.append(slot.plan.entry(slot.first_row, stream, context, *drafts))
        max_len = max(slot.num_drafts for slot in self.slots)
        return entries, Drafts(self._draft_tokens, max_len, draft_logits, dtype)

    def _edit(self, slot: Slot, logits: Tensor, first: int, end: int, reached: bool) -> None:
        """Edits a slot's rows from `first` up to `end`, and notes those that fail."""
        rows, drafts = logits[slot.rows][first:end], self._draft_tokens[slot.drafts][: end - 1]
        if slot.path:
            drafts = torch.cat((drafts.new_tensor(slot.path), drafts))
        failed = slot.plan.edit(slot.request, rows, drafts, len(slot.path) + first, reached=reached)
        slot.failures |= {first + row: cause for row, cause in failed.items()}

    def _gather_draft_tokens(self) -> Tensor:
        """Joins all drafts on the device. Those that are there already stay unseen."""
        vocab, device = self.raw_logits.shape[1], self.raw_logits.device
        on_host: list[int] = []
        parts: list[Tensor | slice] = []
        for slot in self.slots:
            drafts, name = slot.draft.chain, _field_name(slot, "py_draft_tokens")
            if isinstance(drafts, Tensor) and not drafts.is_cpu:
                parts.append(check_tensor(name, drafts, ("k",), device).long())
            elif slot.num_drafts:
                parts.append(slice(len(on_host), len(on_host) + slot.num_drafts))
                on_host += check_tokens(name, drafts, vocab)
        copied = ids_on(device, on_host)
        if all(isinstance(part, slice) for part in parts):
            return copied
        return torch.cat([copied[part] if isinstance(part, slice) else part for part in parts])

    def _checked_draft_logits(self, slot: Slot) -> Tensor | None:
        """Returns the request's draft logits if its rule reads them."""
        draft, target = slot.draft, self.raw_logits
        rows, name = draft.logits, _field_name(slot, "py_draft_logits")
        if rows is None or not slot.num_drafts or draft.is_edited:
            return None
        # Other tokens may have replaced those that were drawn, or they were drawn before the
        # target's width was known. Either way the rows are not their `q`.
        if draft.drawn and not (
            check_rows(name, rows).shape[1] == target.shape[1] and draft.is_as_drawn
        ):
            return None
        rows = check_rows(name, rows, slot.num_drafts, target.shape[1], target.device)
        return rows if slot.plan.rule in (Rule.REJECTION, Rule.BLOCK) else None

    def _edited_draft_logits(self, slot: Slot, rows: Tensor | None) -> Tensor | None:
        """Repeats the edits that the drafts were drawn under."""
        if rows is not None and slot.plan.edits(slot.request):
            rows = _float_copy(rows)
            slot.plan.edit(slot.request, rows, self._draft_tokens[slot.drafts][:-1], 0)
        return rows


def _float_copy(rows: Tensor) -> Tensor:
    return rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _field_name(slot: Slot, name: str) -> str:
    return f"{name} of request {slot.request.request_id}"
