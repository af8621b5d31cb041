"""Runs the generation requests' steps as graphs, while the host is a step behind."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from specstep.core.feed import Feed
from specstep.core.request import LlmRequest
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import NO_SHARE, PassOutput
from specstep.drafter import Drafter
from specstep.drafter.slot_drafter import IDLE, Asked, SlotDrafter, settled
from specstep.executor.device_step import Board, DeviceStep, Shape, Workspace
from specstep.executor.flight import Flight, Seat, read_drafts
from specstep.models.batching import join_passes
from specstep.models.capture import Captures, Work
from specstep.models.graphs import Bucket
from specstep.models.native_engine import NativeEngine
from specstep.models.slots import RECENT, Slots
from specstep.ops.backend import RaggedBatch
from specstep.ranks.communicator import Communicator
from specstep.sampler import TorchSampler
from specstep.sampler.logprobs import to_host
from specstep.sampler.slot_options import Hook, SlotOptions
from specstep.sampler.slot_sampler import SlotSampler

# Larger steps keep the device busy for far longer than the host needs to launch them.
_MAX_ROWS = 2048
_MAX_SHAPES, _FIRST_SLOTS = 256, 64


class StepGraphs:
    """Seats requests in slots, and launches each shape of step from its own graphs.

    Attributes:
        steps: By shape, its stages and the replays of those that have run; the latest last.
        captures: Says whether capturing has failed. The same stages then run without graphs.
    """

    def __init__(self, engine: NativeEngine, sampler: TorchSampler, drafter: SlotDrafter) -> None:
        assert engine.recorder
        self._engine, self._sampler, self._drafter = engine, sampler, drafter
        self._max_seq_len = min(engine.max_seq_len, sampler.max_seq_len)
        size = min(sampler.args.max_num_sequences, _FIRST_SLOTS)
        self._slots = Slots(engine.device, Bucket.holding(1, size, 1).sequences)
        self._options = SlotOptions(sampler, self._slots, engine.vocab_size)
        self._tables = {"pages": engine}
        if drafter.model:
            self._tables.setdefault(drafter.model.pages, drafter.model.engine)
        for name, each in self._tables.items():
            self._slots.array(name, -(-each.max_seq_len // each.cache.page_size), dtype=torch.int32)
        self._seats: list[Seat] = []
        self._seat_of: dict[int, Seat] = {}
        self._last_mark = None
        self.captures = Captures(engine.recorder, _ranks_of(engine, sampler))
        self.steps: OrderedDict[Shape, tuple[DeviceStep, dict[tuple[str, ...], Work]]]
        self.forget()

    @classmethod
    def of(cls, engine: Any, sampler: TorchSampler, drafter: Drafter) -> Self | None:
        """Returns `None` unless each rank's device has graphs, and can do all that these parts do.

        It is a collective call between ranks that can capture.
        """
        if type(engine) is not NativeEngine or type(sampler) is not TorchSampler:
            return None
        ranks = _ranks_of(engine, sampler)
        if not (getattr(ranks, "can_capture", False) and sampler.ranks.can_capture):
            return None
        has_graphs = engine.recorder and sampler.kernels_on(engine.device).name != "reference"
        in_slots = drafter.in_slots(sampler) if has_graphs else None
        if in_slots and in_slots.model and in_slots.model.engine.device != engine.device:
            in_slots = None
        is_agreed = all(ranks.all_gather(in_slots is not None))
        return cls(engine, sampler, in_slots) if in_slots and is_agreed else None

    @property
    def may_run_ahead(self) -> bool:
        """Whether the next step can be launched before the host has read this one."""
        return not any(seat.options.waits for seat in self._seat_of.values())

    def forget(self) -> None:
        """Drops the graphs and their memory."""
        self.steps, self._workspace = OrderedDict(), Workspace(self._engine.device)

    def note_new_layout(self) -> None:
        """Follows `NativeEngine.note_new_layout`, so that the old graphs' memory is freed."""
        assert self._engine.recorder
        self.captures.recorder = self._engine.recorder
        self.forget()

    def release(self, request_id: int) -> None:
        """Frees a request's slot. What a running step makes of it is ignored."""
        if seat := self._seat_of.pop(request_id, None):
            seat.is_taken, seat.options.request.num_pending = False, 0

    def launch(
        self, scheduled: ScheduledRequests, prompts: Sequence[Feed]
    ) -> tuple[Flight, PassOutput | None]:
        """Starts a step with some generation requests. Its pass also runs any `prompts`.

        It waits only to check a new graph, and for a grammar or a processor.
        """
        if self._last_mark is not None:  # The caller that ran that step may have another stream.
            self.captures.recorder.follow(self._last_mark)
        seats = self._seat_all(scheduled.generation_requests)
        requests = [seat.options.request if seat else None for seat in seats]
        running = [(seat.asked or IDLE).order if seat else IDLE.order for seat in seats]
        asked, drafting = self._drafter.plan(self._slots, requests, running, self._max_seq_len)
        slots = {slot: (seat, asked[slot]) for slot, seat in enumerate(seats) if seat}
        options = [seat.options if seat else None for seat in seats]
        rows = [self._most_rows(*each) for each in slots.values()]
        bucket = Bucket.holding(sum(rows), len(seats), max(rows))
        shape = Shape(bucket, drafting, self._options.needs(options))
        step, replays = self._step_for(shape)

        edited, is_drawn = step.board.proposal.logits[-1], self._drafter.is_drawn
        drawn_from = [edited[s] if is_drawn and a.is_drawing else None for s, a in enumerate(asked)]
        self._options.write(options, drafting.depth, drawn_from)
        self._write_pages(requests)
        for seat, own in slots.values():
            seat.asked, seat.options.request.num_pending = own, own.order.depth + 1

        mark, known, outputs, failures = self.captures.recorder.mark, len(replays), None, {}
        run, marks = partial(self._run, step, replays), [mark()]
        if step.has_drafting:
            run("draft")
        marks.append(mark())
        if prompts or shape.needs.has_hook:
            outputs = self._run_beside(step, prompts) if prompts else run("run")
            failures = self._hook(step, slots) if shape.needs.has_hook else {}
            run("verify")
        else:
            run("run", "verify")
        flight = Flight(scheduled, slots, shape, step.board, failures)
        flight.marks, flight.is_timed = [*marks, mark()], known == len(replays)
        self._last_mark = flight.marks[-1]
        for request in scheduled.generation_requests:  # The next plan may come before this lands.
            request.share = NO_SHARE
        return flight, outputs

    def land(self, flight: Flight) -> ScheduledRequests:
        """Waits for a step and applies it. Returns it with the requests that were still there."""
        self.captures.wait(flight.marks[-1])
        if not any(seat.is_taken for seat, _ in flight.slots.values()):
            return replace(flight.scheduled, generation_requests=[])
        sampler, drafter = self._sampler, self._drafter
        state, cached = flight.read(self._options.kernels, drafter.is_drawn)
        if sampler.guard:
            sampler.guard.note_adopted_drafts(flight.dissent)
        sampler.update_requests(state)
        for seat, asked in flight.slots.values():
            if seat.is_taken and seat.asked is asked:
                seat.asked, seat.options.request.num_pending = None, 0
        for request, (num_cached, num_read) in zip(state.requests, cached, strict=True):
            if request.error is None:
                feed = replace(
                    settled(request), num_tokens=min(num_cached, len(request.tokens) - 1)
                )
                self._engine.cache.commit(feed)
                if drafter.model:
                    drafter.model.commit(feed, num_read)
        if drafter.watch:
            drafted = [r for r in state.requests if len(r.last.draft.tokens)]
            drafter.watch.count([r for r in drafted if not r.last.draft.is_copied])
        in_one_pass = bool(drafter.model and getattr(drafter.model.engine, "drafts_in_one_pass", 0))
        return replace(state.scheduled_requests, stopwatch=flight.times(in_one_pass))

    def _seat_all(self, requests: Sequence[LlmRequest]) -> list[Seat | None]:
        """Closes gaps, seats newcomers, and lists who is in the step for a bucket of slots."""
        seats = self._seats
        for slot in reversed(range(len(seats))):
            if not seats[slot].is_taken and slot < len(seats) - 1:
                self._slots.move(len(seats) - 1, slot)
                seats[slot] = seats.pop()
            elif not seats[slot].is_taken:
                seats.pop()
        for request in requests:
            if request.request_id not in self._seat_of:
                self._seat_of[request.request_id] = self._seat(request, len(seats))
                seats.append(self._seat_of[request.request_id])
        chosen = set(requests)
        padding = [None] * (Bucket.holding(1, len(seats), 1).sequences - len(seats))
        return [*(seat if seat.options.request in chosen else None for seat in seats), *padding]

    def _seat(self, request: LlmRequest, slot: int) -> Seat:
        slots, tokens = self._slots, request.tokens
        if slot == slots.capacity:
            slots.double()
            self.forget()
        self._engine.cache.sequences[request.request_id].takes_hits = False
        slots.clear(slot)
        slots.write("length", slot, [len(tokens)])
        slots.write("cached", slot, [self._engine.num_cached(request.request_id)])
        slots.write("recent", slot, ([-1] * RECENT + tokens[-RECENT:])[-RECENT:])
        if self._drafter.model:
            self._drafter.model.seat(slots, slot, settled(request))
        return Seat(self._options.seat(slot, request))

    def _most_rows(self, seat: Seat, asked: Asked) -> int:
        """A side draft that is kept is not cached, and so runs again."""
        request, last = seat.options.request, seat.asked
        if last is None:
            missing = len(request.tokens) - self._engine.num_cached(request.request_id)
        else:
            missing = request.num_pending if last.order.num_side else 1
        return missing + asked.order.depth + asked.order.num_side

    def _write_pages(self, requests: Sequence[LlmRequest | None]) -> None:
        for name, engine in self._tables.items():
            known = (each and engine.cache.sequences.get(each.request_id) for each in requests)
            self._slots.write_rows(name, [own.pages if own else () for own in known])

    def _step_for(self, shape: Shape) -> tuple[DeviceStep, dict[tuple[str, ...], Work]]:
        if shape not in self.steps:
            engine, model, ranks = self._engine, self._drafter.model, self._sampler.ranks
            width, state = (
                model.state_width if model else 0,
                self._slots.first(shape.rows.sequences),
            )
            board = Board.take(self._workspace, shape, engine.vocab_size, width, ranks.size)
            sampler = SlotSampler(self._options.kernels, state, self._options.key, shape.needs)
            layers = getattr(model and model.engine, "hidden_layers", ())
            run_pass = partial(engine.decoder.run, layers=layers)
            step = DeviceStep(shape, state, board, run_pass, self._drafter, sampler, ranks)
            self.steps[shape] = step, {}
            if len(self.steps) > _MAX_SHAPES:
                self.steps.popitem(last=False)
        self.steps.move_to_end(shape)
        return self.steps[shape]

    def _run(self, step: DeviceStep, replays: dict[tuple[str, ...], Work], *stages: str) -> None:
        if replay := replays.get(stages):
            return replay()
        run = partial(_run_stages, step, stages)
        if step.shape.rows.rows > _MAX_ROWS:
            return run()
        replays[stages] = self.captures.first_run(
            run, [*step.state.values(), *step.board.tensors()]
        )

    def _run_beside(self, step: DeviceStep, prompts: Sequence[Feed]) -> PassOutput:
        """Runs the slots' rows in the first pass of the prompts, to read the weights only once."""
        run_alone, outputs = self._engine.run_pass, []

        def run_slots(*slot_rows: Any) -> tuple[Tensor, Mapping[int, Tensor]]:
            results: list[tuple[Tensor, Mapping[int, Tensor]]] = []

            def run_prompts(
                token_ids: Tensor, batch: RaggedBatch, wanted: Tensor, layers: Sequence[int]
            ) -> tuple[Tensor, Mapping[int, Tensor]]:
                if results:
                    return run_alone(token_ids, batch, wanted, layers)
                joined = join_passes((token_ids, batch, wanted), slot_rows)
                logits, hidden = self._engine.decoder.run(*joined, layers)
                rows, count = len(token_ids), len(wanted)
                results.append((logits[count:], {k: v[rows:] for k, v in hidden.items()}))
                return logits[:count], {k: v[:rows] for k, v in hidden.items()}

            outputs.append(self._engine.forward_through(run_prompts, prompts))
            return results[0]

        step.run(run_slots)
        return outputs[0] if isinstance(outputs[0], PassOutput) else PassOutput(outputs[0])

    def _hook(
        self, step: DeviceStep, slots: Mapping[int, tuple[Seat, Asked]]
    ) -> dict[int, dict[int, str]]:
        board, proposal = step.board, step.board.proposal
        hook = Hook(
            step.sampler, board.logits[-1], board.first_rows, proposal.chain, self._max_seq_len
        )
        parts = (board.first_rows[:, None], proposal.chain, proposal.side.flatten(1))
        drafts = to_host(torch.cat(parts, dim=1))
        self.captures.wait(self.captures.recorder.mark())
        seen, end = drafts.tolist(), 1 + proposal.chain.shape[1]
        return {
            slot: hook.edit(slot, seat.options, own[0], *read_drafts(own[1:end], own[end:]))
            for slot, (seat, _) in slots.items()
            if seat.options.editor and (own := seen[slot])
        }


def _ranks_of(engine: NativeEngine, sampler: TorchSampler) -> Communicator:
    return max(sampler.ranks, engine.decoder.communicator, key=lambda each: each.size)


def _run_stages(step: DeviceStep, stages: Sequence[str]) -> None:
    for stage in stages:
        getattr(step, stage)()
