"""What a run measures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from specstep.apps.files.input_file import InputLine

STORED, INT8, INT4 = PRECISIONS = "stored", "int8", "int4"
"""What specstep makes of the model. Any other precision is the name of a shared GGUF file."""
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    "sampled": {"temperature": 0.8, "top_p": 0.95},
}
ENGINES: tuple[str, ...] = (
    "plain",
    "speculative",
    "transformers",
    "llama-plain",
    "llama-draft",
    "llama-ngram",
)
ENGINES += ("openvino-plain", "openvino-draft")
PLAIN = "specstep plain"


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The llama.cpp peer. Where there are several candidates, a short sweep picks the fastest.

    Attributes:
        server: The path of `llama-server`.
        ggufs: The target's files, by precision.
        draft_gguf: The draft's file.
        draft_settings: Pairs of draft length and p-min, by precision.
        ngram_settings: Pairs of match length and draft length.
        flags: Added to every server's command.
    """

    server: str
    ggufs: dict[str, list[str]]
    draft_gguf: str | None
    draft_settings: dict[str, list[tuple[int, float]]]
    ngram_settings: list[tuple[int, int]]
    flags: list[str] = field(default_factory=list)

    @property
    def shared(self) -> dict[str, str]:
        """The files that specstep runs too, by precision."""
        return {name: paths[0] for name, paths in self.ggufs.items() if name not in PRECISIONS}


@dataclass(frozen=True, kw_only=True)
class OpenVinoConfig:
    """The OpenVINO GenAI peer. A short sweep picks among the candidates.

    Attributes:
        python: The path of an interpreter that has `openvino_genai`.
        models: The exported target's folder, by precision.
        draft: The exported draft's.
        draft_lengths: The candidates.
        properties: Those for the CPU plugin's properties, each a JSON object.
    """

    python: str
    models: dict[str, str]
    draft: str | None
    draft_lengths: list[int]
    properties: list[str]


@dataclass(frozen=True, kw_only=True)
class Config:
    """All that gives a measurement its meaning. A run resumes only under an equal one.

    Attributes:
        llm: `LLM`'s arguments, but for the draft, the quantization and prefix caching.
        drafts: Those to compare. Suites other than `decode` use the first.
        prompts_digest: Stands for the prompts' content.
        max_tokens: The most new tokens for a prompt.
        threads: For every engine.
        quick: Shortens every suite.
        reuses_prefill: Lets a process skip the prefill that comes before a repeat's first token.
        transformers_dtypes: The candidates.
        llama: `None` without that peer.
        openvino: Likewise.
    """

    llm: dict[str, Any]
    drafts: list[str]
    prompts_digest: str
    max_tokens: int
    threads: int
    quick: bool
    reuses_prefill: bool
    transformers_dtypes: list[str]
    llama: LlamaConfig | None
    openvino: OpenVinoConfig | None = None

    @property
    def shared_ggufs(self) -> dict[str, str]:
        """See `LlamaConfig.shared`."""
        return self.llama.shared if self.llama else {}

    @property
    def turns(self) -> int:
        """How often engines repeat one work. It is even, so that no order is favoured."""
        return 2 if self.quick else 4


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """A user's own lines, and how the `traffic` suite sends them.

    Attributes:
        lines: As `specstep generate` reads them, bad ones included.
        flags: The options that a line does not set, as JSON.
        chat: `--chat`, if it is given.
        caches_prefixes: Whether the lines of one timing may share prefixes.
        concurrencies: The numbers of lines under way at once.
        turns: How often each engine is timed at each of them.
    """

    lines: Sequence[InputLine]
    flags: dict[str, Any]
    chat: bool | None
    caches_prefixes: bool
    concurrencies: list[int]
    turns: int


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which measurements to take now. A resumed run may ask for others."""

    precisions: list[str]
    modes: list[str]
    engines: list[str]
    num_prompts: int | None
    traffic: Traffic | None = None
