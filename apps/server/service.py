"""All that the server's requests share."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from specstep.apps.server.errors import ApiError
from specstep.apps.server.limits import MAX_HELD_BODIES, Bounds
from specstep.apps.server.logprobs import LogprobWriter
from specstep.apps.server.metrics import Metrics
from specstep.apps.server.supervisor import Supervisor
from specstep.core.sampling_params import OPTIONS
from specstep.llm import LLM

T = TypeVar("T")

_WORKERS = 8
_MODEL_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_tokens")


class Allowance:
    """Something that requests share, such as places in the queue. It is for the event loop."""

    def __init__(self, total: int, refusal: str) -> None:
        self.total, self._used, self._refusal = total, 0, refusal

    @contextlib.contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        """Holds some of it, or raises a 429."""
        if self._used + amount > self.total:
            raise ApiError(429, f"{self._refusal}; try again later", code="queue_full")
        self._used += amount
        try:
            yield
        finally:
            self._used -= amount


class Service:
    """The models, the allowances, the metrics and the workers.

    Args:
        llm: The models.
        model: The name that clients call them by.
        bounds: See `Bounds`.
        generation_config: `"auto"` takes the sampling defaults from the model, and `"openai"` not.

    Attributes:
        defaults: The model's values for the options that a request leaves unset.
    """

    def __init__(
        self, llm: LLM, model: str, bounds: Bounds, generation_config: str = "auto"
    ) -> None:
        if llm.tokenizer is None:
            raise ValueError(f"{model} has no tokenizer, and the server needs one")
        self.llm, self.model, self.bounds = llm, model, bounds
        self.defaults = _model_defaults(llm) if generation_config == "auto" else {}
        self.metrics = Metrics(llm.engine, model)
        self.supervisor = Supervisor(llm.engine)
        self.logprob_writer = LogprobWriter(llm)
        self.places = Allowance(bounds.num_places, "the queue is full")
        memory = MAX_HELD_BODIES * bounds.max_body_bytes
        self.body_bytes = Allowance(memory, "the server holds too many large requests")
        self.workers = ThreadPoolExecutor(_WORKERS, "specstep-worker")

    def check_model(self, name: str | None) -> None:
        """Raises a 404 unless the name is ours or is left out."""
        if name and name != self.model:
            message = f"the model {name[:200]!r} does not exist; this server has {self.model!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    async def in_worker(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs what would hold up the event loop. It must run no tensor operation."""
        return await asyncio.get_running_loop().run_in_executor(self.workers, function, *arguments)


def _model_defaults(llm: LLM) -> dict[str, Any]:
    try:
        params = llm.get_default_sampling_params()
    except ValueError as error:
        advice = "correct it, or pass --generation-config openai"
        raise ValueError(f"in generation_config.json, {error}; {advice}") from None
    values = {name: getattr(params, name) for name in _MODEL_OPTIONS}
    if llm.engine.checkpoint.generation_config.get("do_sample") is False:
        values["temperature"] = 0.0
    return {name: value for name, value in values.items() if value != OPTIONS[name].default}
