"""The inputs of `RejectionSampler`, under vLLM's names."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from specstep.core.sampling_params import SamplingParams
from specstep.core.validation import bad_value, check_token_ids

PerRequest: TypeAlias = Tensor | Sequence[float] | None

_VLLM_GREEDY_TEMPERATURE = -1
_NEUTRAL_PENALTIES = {"frequency_penalties": 0, "presence_penalties": 0, "repetition_penalties": 1}
_UNSUPPORTED = (
    "max_num_logprobs",
    "min_tokens",
    "logit_bias",
    "allowed_token_ids_mask",
    "bad_words_token_ids",
    "logitsprocs",
)


@dataclass
class SpecDecodeMetadata:
    """A batch's drafts.

    Attributes:
        draft_token_ids: `[total drafts]` integers, request after request.
        num_draft_tokens: How many each request has.
    """

    draft_token_ids: Tensor
    num_draft_tokens: list[int]

    @classmethod
    def make_dummy(
        cls, draft_token_ids: Sequence[Sequence[int]], device: torch.device | str
    ) -> "SpecDecodeMetadata":
        """Builds the metadata from one list of drafts for each request."""
        drafts = [check_token_ids("draft_token_ids", tokens) for tokens in draft_token_ids]
        flat = [token for tokens in drafts for token in tokens]
        if max(flat, default=0) >= 2**31:
            raise bad_value("each token id in draft_token_ids", max(flat), "inside the vocabulary")
        return cls(torch.tensor(flat, dtype=torch.int32, device=device), list(map(len, drafts)))

    @property
    def max_spec_len(self) -> int:
        """The most drafts that a request has."""
        return max(self.num_draft_tokens, default=0)


@dataclass
class SamplingMetadata:
    """A batch's options, with one value for each request.

    The fields after `all_random` are there so that a vLLM loop can pass what it has. One that would
    change the result is refused by name: `TorchSampler` has those options.

    Attributes:
        temperature: 0 is greedy, and `None` makes all requests greedy.
        top_k: 0 and -1 keep all.
        top_p: 1 keeps all.
        generators: By batch index, for requests that draw from their own.
        min_p: 0 keeps all.
        all_greedy: Makes all requests greedy.
        all_random: Says that none is greedy.
    """

    temperature: PerRequest = None
    top_k: PerRequest = None
    top_p: PerRequest = None
    generators: Mapping[int, torch.Generator] = field(default_factory=dict)
    _: KW_ONLY
    min_p: PerRequest = None
    all_greedy: bool = False
    all_random: bool = False
    no_penalties: bool = False
    frequency_penalties: PerRequest = None
    presence_penalties: PerRequest = None
    repetition_penalties: PerRequest = None
    prompt_token_ids: Any = None
    output_token_ids: Any = None
    spec_token_ids: Any = None
    max_num_logprobs: int | None = None
    min_tokens: Any = None
    logit_bias: Any = None
    allowed_token_ids_mask: Tensor | None = None
    bad_words_token_ids: Any = None
    logitsprocs: Any = None

    def __post_init__(self) -> None:
        _refuse_unsupported(self)


def request_params(metadata: SamplingMetadata, batch_size: int) -> list[SamplingParams]:
    """Checks the metadata, and returns each request's options."""
    _refuse_unsupported(metadata)
    if metadata.all_greedy or metadata.temperature is None:
        if metadata.all_random:
            raise ValueError("all_random needs a temperature, and contradicts all_greedy")
        return [SamplingParams()] * batch_size
    names = ("temperature", "top_k", "top_p", "min_p")
    columns = [_per_request(name, getattr(metadata, name), batch_size) for name in names]
    columns[0] = [0 if value == _VLLM_GREEDY_TEMPERATURE else value for value in columns[0]]
    rows = list(zip(*columns, strict=True))
    distinct = {row: SamplingParams(**dict(zip(names, row, strict=True))) for row in set(rows)}
    return [distinct[row] for row in rows]


def _as_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _per_request(name: str, value: PerRequest, batch_size: int) -> list[Any]:
    values = [None] * batch_size if value is None else _as_list(value)
    is_flat = isinstance(values, Sequence) and not any(isinstance(v, list) for v in values)
    if not is_flat or len(values) != batch_size:
        raise bad_value(name, values, f"one value for each of the {batch_size} requests")
    return list(values)


def _is_set(value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(value.any())
    value = getattr(value, "all", value)  # vLLM keeps its logits processors there.
    if isinstance(value, Mapping):
        value = value.values()
    return any(value) if hasattr(value, "__iter__") else bool(value)


def _refuse_unsupported(metadata: SamplingMetadata) -> None:
    refused = [name for name in _UNSUPPORTED if _is_set(getattr(metadata, name, None))]
    if not metadata.no_penalties:
        for name, neutral in _NEUTRAL_PENALTIES.items():
            values = getattr(metadata, name)
            if values is not None and (torch.as_tensor(values) != neutral).any():
                refused.append(name)
    if refused:
        raise ValueError(f"RejectionSampler does not apply {', '.join(refused)}; use TorchSampler")
