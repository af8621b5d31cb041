"""The flags of `specstep bench` for a user's own traffic."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from typer import BadParameter, Option

from specstep.apps.bench.config import Traffic
from specstep.apps.cli.options import SamplingFlags, sampling_fields
from specstep.apps.files.input_file import InputLine
from specstep.apps.files.line_options import params_from_json
from specstep.core.sampling_params import SamplingParams

_CONCURRENCIES = (1, 4, 16)
_TURNS = 4

# The command has a `--max-tokens` for all its suites.
_Sampling: Any = dataclasses.make_dataclass(
    "_Sampling",
    [
        (f.name, f.type, f.default)
        for f in dataclasses.fields(SamplingFlags)
        if f.name != "max_tokens"
    ],
    frozen=True,
    kw_only=True,
)


@dataclass(frozen=True, kw_only=True)
class TrafficFlags(_Sampling):
    """The `traffic` suite's, with those of `specstep generate` that lines may override."""

    concurrency: Annotated[
        str | None, Option(help="Lines under way at once, with commas; 1,4,16 by default.")
    ] = None
    turns: Annotated[
        int | None, Option(min=_TURNS, help="Timings of each; more narrow the spread.")
    ] = None
    chat: Annotated[bool | None, Option(help="Send text as a user's message.")] = None

    @property
    def first_given(self) -> str | None:
        """The first of these flags that has been given."""
        own = (name for name in ("concurrency", "turns", "chat") if getattr(self, name) is not None)
        name = next(iter([*own, *sampling_fields(self)]), None)
        return name and "--" + name.replace("_", "-")

    def traffic(
        self,
        lines: Sequence[InputLine],
        llm: dict[str, Any],
        *,
        max_tokens: int | None,
        caches_prefixes: bool,
    ) -> Traffic:
        """Returns the checked flags, given `LLM`'s arguments."""
        from specstep.apps.lines.requests import check_batch

        flags = sampling_fields(self) | ({"max_tokens": max_tokens} if max_tokens else {})
        params_from_json(SamplingParams(), flags)
        check_batch(lines, flags, self.chat, llm["model"])
        return Traffic(
            lines=sorted(lines, key=lambda line: line.number),
            flags=flags,
            chat=self.chat,
            caches_prefixes=caches_prefixes,
            concurrencies=self._concurrencies(llm["max_batch_size"]),
            turns=self.turns or _TURNS,
        )

    def _concurrencies(self, most: int) -> list[int]:
        if self.concurrency is None:
            return sorted({min(number, most) for number in _CONCURRENCIES})
        words = [word.strip() for word in self.concurrency.split(",")]
        if not all(word.isdecimal() and 1 <= int(word) <= most for word in words):
            message = f"it must be numbers from 1 to --max-batch-size, {most}, with commas"
            raise BadParameter(message, param_hint="--concurrency")
        return sorted(set(map(int, words)))
