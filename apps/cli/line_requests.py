"""Makes requests of the flags and the text that the command was given."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any

from specstep.apps.files.input_file import InputLine
from specstep.apps.files.line_options import RANDOM_SEED, params_from_json
from specstep.core.sampling_params import SamplingParams
from specstep.executor.admission import Prompt
from specstep.executor.job import Job
from specstep.llm import LLM


@dataclass(frozen=True)
class LineRequests:
    """Turns an input's lines into jobs.

    Attributes:
        llm: The models.
        defaults: The options that a line does not set.
        chat: Whether text is sent as a user's message.
        random_seed: Seeds the lines that have no seed.
    """

    llm: LLM
    defaults: SamplingParams
    chat: bool
    random_seed: int | None

    def create_job(self, line: InputLine) -> Job:
        """Returns the line's job, or raises a `ValueError` that says what is wrong with it."""
        params = self.params(line)
        prompt: Any = line.fields.get("prompt")
        if prompt is None:
            prompt = self.llm.encode_chat(line.fields["messages"])
        elif self.is_chat(line):
            prompt = as_message(self.llm, line.message)
        salt = line.options.get("cache_salt")
        return self.llm.engine.jobs.create(prompt, params, streams=False, cache_salt=salt)

    def params(self, line: InputLine) -> SamplingParams:
        """Returns the line's options over the flags, or raises `ValueError`."""
        if line.error:
            raise ValueError(line.error)
        params = (
            params_from_json(self.defaults, options) if (options := line.options) else self.defaults
        )
        if not self.uses_random_seed(line):
            return params
        # One generator for all would start again in a resumed run, and repeat its numbers.
        digest = hashlib.sha256(f"{self.random_seed} {line.key}".encode()).digest()
        return dataclasses.replace(params, seed=int.from_bytes(digest[:7]))

    def uses_random_seed(self, line: InputLine) -> bool:
        """Says whether the line's seed comes from `random_seed`."""
        has_seed = line.options.get("seed", self.defaults.seed) not in (None, RANDOM_SEED)
        return self.random_seed is not None and not has_seed

    def is_chat(self, line: InputLine) -> bool:
        """Says whether the line goes through the chat template."""
        prompt = line.fields.get("prompt")
        return prompt is None or (self.chat and isinstance(prompt, str))


def uses_chat(llm: LLM, flag: bool | None) -> bool:
    """Settles `--chat`, which is on by default where there is a chat template."""
    return bool(getattr(llm.tokenizer, "chat_template", None)) if flag is None else flag


def as_message(llm: LLM, text: str) -> Prompt:
    """Makes a prompt of a user's message. An empty one is left to be refused."""
    return llm.encode_chat([{"role": "user", "content": text}]) if text else text
