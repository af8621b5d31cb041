"""What every engine is asked, and what it answers."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Work:
    """Prompts that run together.

    Attributes:
        prompts: Token ids, so that every engine sees the same ones.
        max_tokens: The most new tokens for each.
        temperature: 0 is greedy.
        top_p: Applied after the temperature.
        speculates: Off, an engine that has a draft decodes plainly.
        ignore_eos: Makes every prompt run to `max_tokens`.
        streams: Off, specstep gives each output whole, as `generate` does.
        options: More of specstep's `SamplingParams`, or of OpenVINO's `GenerationConfig`.
    """

    prompts: list[list[int]]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    speculates: bool = True
    ignore_eos: bool = False
    streams: bool = True
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How one `Work` went. Decoding starts once every prompt has its first token.

    Attributes:
        prompt_tokens: The prompts' lengths together.
        cached_tokens: Those of them that a prompt cache spared.
        new_tokens: All tokens generated, the first ones and those that end an output included.
        first_token_seconds: From the start until decoding starts.
        decode_tokens: The tokens generated after that.
        decode_seconds: The time that they took.
        steps: The target's passes that gave them, counted for each prompt.
        drafted: Draft tokens checked.
        accepted: Draft tokens kept.
        native_seconds: The part of `decode_seconds` inside specstep's C++ model kernels.
        guard_seconds: The part in which ranks compare their values, waits included.
        checksum: Stands for specstep's tokens.
        target_bytes: The target's weights on rank 0.
        cache_bytes: The most KV cache that was in use.
        peak_bytes: The most resident memory that the process has had, loading included.
        base_bytes: What it had with only Python and torch loaded.
    """

    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    steps: int = 0
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    native_seconds: float = 0.0
    guard_seconds: float = 0.0
    checksum: int | None = None
    target_bytes: int = 0
    cache_bytes: int = 0
    peak_bytes: int = 0
    base_bytes: int = 0


class Engine(Protocol):
    """A loaded model, which uses no processor time between runs."""

    def run(self, work: Work) -> Timing:
        """Generates, and times it."""

    def close(self) -> None:
        """Ends its process."""


class EngineSpec(Hashable, Protocol):
    """Says how to start an engine. Equal specs share one."""

    def start(self, threads: int) -> Engine:
        """Loads the model."""
