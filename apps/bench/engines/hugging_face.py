"""transformers' `generate`, plain and assisted."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specstep.apps.bench.engines.base import Timing, Work
from specstep.apps.bench.engines.worker import Worker


@dataclass(frozen=True, kw_only=True)
class TransformersSpec:
    """A target and perhaps an assistant, in one dtype."""

    model: str
    draft: str | None
    dtype: str
    device: str
    revision: str | None = None
    draft_revision: str | None = None
    trust_remote_code: bool = False

    def start(self, threads: int) -> Worker:
        """See `EngineSpec.start`."""
        return Worker("transformers", self.load, threads)

    def load(self) -> "TransformersEngine":
        """Loads it in this process."""
        draft = self._read(self.draft, self.draft_revision) if self.draft else None
        return TransformersEngine(self._read(self.model, self.revision), draft)

    def _read(self, name: str, revision: str | None) -> Any:
        from transformers import AutoModelForCausalLM

        model: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=self.dtype, revision=revision, trust_remote_code=self.trust_remote_code
        )
        has_gpu = torch.cuda.is_available()
        return model.to(("cuda" if has_gpu else "cpu") if self.device == "auto" else self.device)


class TransformersEngine:
    """Times one prompt at a time. It cannot see how many drafts were made."""

    def __init__(self, model: Any, draft: Any) -> None:
        self._model, self._draft = model, draft

    def run(self, work: Work) -> Timing:
        """See `Engine.run`."""
        [prompt] = work.prompts
        ids = torch.tensor([prompt], device=self._model.device)
        sampling = {"temperature": work.temperature, "top_p": work.top_p, "top_k": 0}
        stopwatch = _Stopwatch()
        self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=work.max_tokens,
            min_new_tokens=work.max_tokens if work.ignore_eos else None,
            do_sample=work.temperature > 0,
            repetition_penalty=1.0,
            assistant_model=self._draft if work.speculates else None,
            streamer=stopwatch,
            **(sampling if work.temperature else {}),
        )
        (start, _), (first_clock, first_tokens), *later = stopwatch.laps
        decode_tokens = sum(count for _, count in later)
        return Timing(
            prompt_tokens=len(prompt),
            new_tokens=first_tokens + decode_tokens,
            first_token_seconds=first_clock - start,
            decode_tokens=decode_tokens,
            decode_seconds=stopwatch.laps[-1][0] - first_clock,
            steps=len(later),
        )


class _Stopwatch:
    """A streamer, which is given the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.laps: list[tuple[float, int]] = []

    def put(self, tokens: Tensor) -> None:
        self.laps.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass
