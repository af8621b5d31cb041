"""Makes requests of the flags and the text that a command was given."""

import dataclasses
import hashlib
import importlib.util
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specstep.apps.files.input_file import InputLine
from specstep.apps.files.line_options import params_from_json
from specstep.apps.lines.order import Order
from specstep.core.sampling_params import SamplingParams
from specstep.executor.admission import Prompt
from specstep.executor.job import Job
from specstep.llm import LLM

if TYPE_CHECKING:
    from specstep.apps.lines.batch import BatchServer

# Each route has its own form for these.
_NOT_FOR_BATCHES = ("logprobs", "prediction", "guided_decoding")


class LineRequests:
    """Turns an input's lines into orders.

    Args:
        llm: The models.
        flags: The options that a line does not set, as JSON.
        chat: Whether text is sent as a user's message.
        random_seed: Seeds the lines that have no seed.
        generation_config: For a batch file, as the server takes it.

    Attributes:
        model_name: Results are passed on, so it holds no whole path.
    """

    def __init__(
        self,
        llm: LLM,
        flags: Mapping[str, Any],
        chat: bool,
        random_seed: int | None,
        generation_config: str = "auto",
    ) -> None:
        self.llm, self._flags, self._chat, self._random_seed = llm, flags, chat, random_seed
        self._generation_config = generation_config
        self._defaults = params_from_json(SamplingParams(), flags)
        checkpoint = llm.engine.checkpoint
        place = Path(checkpoint.files.gguf or checkpoint.files.folder.resolve())
        self.model_name = checkpoint.name if checkpoint.files.commit else place.name

    def order(
        self,
        line: InputLine,
        adjust: Callable[[SamplingParams], SamplingParams] = lambda params: params,
        salt: str = "",
    ) -> Order:
        """Returns the line's order, or raises a `ValueError` that says what is wrong with it.

        Args:
            line: Any line.
            adjust: Changes its options, once they have been read.
            salt: Is added to its `cache_salt`.
        """
        if line.error:
            raise ValueError(line.error)
        jobs = self.llm.engine.jobs

        def salted(own: Any) -> Any:
            return f"{own or ''}{salt}" if salt else own

        def remake(job: Job) -> Job:
            given = job.submission
            params, own = adjust(self._seeded(line, given.params)), salted(given.cache_salt)
            submission = dataclasses.replace(given, params=params, cache_salt=own)
            remade = jobs.build(submission, streams=False)
            remade.rewrite = job.rewrite
            return remade

        if line.is_batch:
            return self._server.order(line, remake)
        params = adjust(self.params(line))
        prompt: Any = line.fields.get("prompt")
        if prompt is None:
            prompt = self.llm.encode_chat(line.fields["messages"])
        elif self.is_chat(line):
            prompt = as_message(self.llm, line.message)
        own = salted(line.options.get("cache_salt"))
        return Order([jobs.create(prompt, params, streams=False, cache_salt=own)])

    def params(self, line: InputLine) -> SamplingParams:
        """Returns the line's options over the flags, or raises `ValueError`."""
        if line.error or line.is_batch:
            return self.order(line).jobs[0].submission.params
        options = line.options
        params = params_from_json(self._defaults, options) if options else self._defaults
        return self._seeded(line, params)

    def seed_for(self, line: InputLine) -> int | None:
        """Returns the seed that `random_seed` gives the line, if it has none."""
        if self._random_seed is None:
            return None
        # One generator for all would start again in a resumed run, and repeat its numbers.
        digest = hashlib.sha256(f"{self._random_seed} {line.key}".encode()).digest()
        return int.from_bytes(digest[:7])

    def is_chat(self, line: InputLine) -> bool:
        """Says whether the line goes through the chat template."""
        if line.is_batch:
            return line.fields["url"] != "/v1/completions"
        prompt = line.fields.get("prompt")
        return prompt is None or (self._chat and isinstance(prompt, str))

    def _seeded(self, line: InputLine, params: SamplingParams) -> SamplingParams:
        seed = self.seed_for(line) if params.seed is None else None
        return params if seed is None else dataclasses.replace(params, seed=seed)

    @cached_property
    def _server(self) -> "BatchServer":
        from specstep.apps.lines.batch import BatchServer

        return BatchServer(self.llm, self.model_name, self._flags, self._generation_config)


def check_batch(
    lines: Sequence[InputLine], flags: Mapping[str, Any], chat: bool | None, model: str | None
) -> None:
    """Refuses, before anything loads, what a batch file cannot run with. Other files pass."""
    if not lines[0].is_batch:
        return
    if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client"))):
        raise ValueError('a batch file is answered as by the server: pip install "specstep[serve]"')
    if chat is not None:
        raise ValueError("--chat does not apply to a batch file, where each line's url decides")
    for name in filter(flags.__contains__, _NOT_FOR_BATCHES):
        flag = "--" + name.replace("_", "-")
        raise ValueError(f"{flag} does not apply to a batch file; ask for it in each body")
    named = (line.fields["body"].get("model") for line in lines if not line.error)
    if other := next((name for name in named if name and name != model), None):
        warnings.warn(f"the file asks for {other!r:.100}, but {model} answers", stacklevel=2)


def uses_chat(llm: LLM, flag: bool | None) -> bool:
    """Settles `--chat`, which is on by default where there is a chat template."""
    return bool(getattr(llm.tokenizer, "chat_template", None)) if flag is None else flag


def as_message(llm: LLM, text: str) -> Prompt:
    """Makes a prompt of a user's message. An empty one is left to be refused."""
    return llm.encode_chat([{"role": "user", "content": text}]) if text else text
