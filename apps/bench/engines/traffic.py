"""specstep, answering a file's lines as `specstep generate` does."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from specstep import LLM, SamplingParams
from specstep.apps.bench.engines.base import Timing, Work
from specstep.apps.bench.engines.own import OwnSpec, forget_prefixes
from specstep.apps.files.input_file import InputLine
from specstep.apps.lines.order import Order, as_finished
from specstep.apps.lines.requests import LineRequests, uses_chat
from specstep.core.results import SpeculationStats


@dataclass(frozen=True, kw_only=True)
class LinesWork(Work):
    """Lines in place of prompts. `max_tokens` caps their own, and `speculates` applies.

    Attributes:
        lines: Any that occur again find nothing of their earlier run in the prefix cache.
        concurrency: How many are under way at once.
    """

    lines: Sequence[InputLine]
    concurrency: int


@dataclass(frozen=True, kw_only=True)
class LinesTiming(Timing):
    """Prompts and decoding overlap, so `decode_seconds` is the whole time.

    Attributes:
        answered: The lines that got their answer.
        failed: The others.
        line_seconds: The answered lines' times from start to end, together.
        passes: The target's.
    """

    answered: int
    failed: int
    line_seconds: float
    passes: int


@dataclass(frozen=True, kw_only=True)
class TrafficSpec(OwnSpec):
    """An `LLM`, and what `specstep generate` would be told beside it.

    Attributes:
        flags: See `LineRequests`.
        chat: `--chat`, if it is given.
    """

    flags: dict[str, Any] = dataclasses.field(hash=False)
    chat: bool | None

    def load(self) -> Any:
        """Loads it in this process."""
        arguments = dict(self.arguments)
        llm = LLM(**arguments)
        chat, seed = uses_chat(llm, self.chat), arguments["random_seed"]
        return TrafficEngine(LineRequests(llm, self.flags, chat, seed))


class TrafficEngine:
    """Times an `LLM` under a steady number of lines."""

    def __init__(self, requests: LineRequests) -> None:
        self._requests, self._engine = requests, requests.llm.engine

    def find_errors(self, lines: Sequence[InputLine]) -> dict[str, str]:
        """Says, by key, why the lines that cannot run cannot."""
        errors = {}
        for line in lines:
            try:
                self._requests.order(line)
            except ValueError as error:
                errors[line.key] = f"line {line.number}: {error}"
        return errors

    def run(self, work: Work) -> Timing:
        """See `Engine.run`."""
        if not isinstance(work, LinesWork):  # The warm-up.
            self._engine.probe()
            return Timing(prompt_tokens=1, new_tokens=1, first_token_seconds=0.0)
        self._engine.call(partial(forget_prefixes, False))
        repeats, began = dict[str, int](), dict[Order, float]()

        def create(line: InputLine) -> Order:
            start, repeat = time.perf_counter(), repeats.get(line.key, 0)
            repeats[line.key] = repeat + 1
            order = self._requests.order(line, partial(_adjust, work), salt=str(repeat or ""))
            began[order] = start
            return order

        before, start = self._engine.stats(), time.perf_counter()
        answered, tokens, line_seconds, drafts = 0, 0, 0.0, SpeculationStats()
        for _, order in as_finished(self._engine, work.lines, create, work.concurrency):
            if isinstance(order, Order) and not order.error:
                answered += 1
                line_seconds += time.perf_counter() - began.pop(order)
                tokens += sum(len(one.token_ids) for each in order.results for one in each.outputs)
                drafts = sum((result.speculation for result in order.results), drafts)
        seconds, after = time.perf_counter() - start, self._engine.stats()
        return LinesTiming(
            prompt_tokens=after.prefix_queries - before.prefix_queries,
            cached_tokens=after.prefix_hits - before.prefix_hits,
            new_tokens=tokens,
            first_token_seconds=0.0,
            decode_tokens=tokens,
            decode_seconds=seconds,
            **dataclasses.asdict(drafts),
            answered=answered,
            failed=len(work.lines) - answered,
            line_seconds=line_seconds,
            passes=after.steps - before.steps,
        )


def _adjust(work: Work, params: SamplingParams) -> SamplingParams:
    changes: dict[str, Any] = {} if work.speculates else {"draft_len": 0}
    if params.max_tokens is None or params.max_tokens > work.max_tokens:
        changes["max_tokens"] = work.max_tokens
        changes["min_tokens"] = min(params.min_tokens, work.max_tokens)
    return dataclasses.replace(params, **changes)
