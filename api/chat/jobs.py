"""Makes prompts and jobs of conversations."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from specstep.chat.options import ChatOptions
from specstep.chat.template import ChatTemplate
from specstep.core.errors import RequestError
from specstep.core.sampling_params import SamplingParams
from specstep.core.validation import bad_value, check_text
from specstep.executor.admission import JobBuilder
from specstep.executor.job import Job
from specstep.from_json import read_conversation

_DEFAULTS = SamplingParams()


@dataclass(frozen=True)
class ChatJobs:
    """`JobBuilder`, for conversations. Its methods raise a `ValueError` that names the fault."""

    jobs: JobBuilder
    template: ChatTemplate

    def render(self, conversation: Any, options: ChatOptions, must_fit: bool = True) -> str:
        """Returns the text for the template's encoder.

        Args:
            conversation: The messages.
            options: All else that the template is given.
            must_fit: Whether to refuse messages that are far too long for the context.
        """
        messages = read_conversation(conversation)
        calls = [message["tool_calls"] for message in messages if "tool_calls" in message]
        if options.functions or options.variables:
            # A template may take long over data, and has no reason to leave out any of this.
            self.jobs.check_text(_as_text([options.tools, dict(options.variables)]))
        if calls:
            self.jobs.check_characters(len(_as_text(calls)))
        if must_fit:
            # Only by characters, since a template may leave out much, such as earlier reasoning.
            self.jobs.check_characters(sum(len(message["content"]) for message in messages))
        return check_text("the prompt", self.template.render(messages, options))

    def encode(self, conversation: Any, options: ChatOptions) -> list[int]:
        """Returns a conversation's tokens."""
        return self._encode(self.render(conversation, options), _DEFAULTS)

    def create(
        self, conversation: Any, params: SamplingParams | None, options: ChatOptions, **others: Any
    ) -> Job:
        """Makes a job whose outputs are parsed. The other arguments are `JobBuilder.create`'s."""
        params = _DEFAULTS if params is None else params
        if not isinstance(params, SamplingParams):
            raise bad_value("params", params, "a SamplingParams")
        text = self.render(conversation, options, must_fit=not self.jobs.num_kept(params))
        token_ids = self._encode(text, params)
        guide, reader = self.template.plan(text, options, params.guided_decoding)
        if guide is not params.guided_decoding:
            params = dataclasses.replace(params, guided_decoding=guide)
        job = self.jobs.create(token_ids, params, **others)
        job.rewrite = reader
        return job

    def _encode(self, text: str, params: SamplingParams) -> list[int]:
        encoder = self.template.encoder
        if self.jobs.num_kept(params):
            return self.jobs.encode(text, encoder.encode, params)
        self.jobs.check_text(encoder.as_written(text))
        return encoder.encode(text)


def _as_text(data: Any) -> str:
    try:
        return json.dumps(data, ensure_ascii=False, default=repr)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"tools, calls and chat_template_kwargs must be JSON: {error}") from None
