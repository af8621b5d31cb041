"""Writes what the engine gives as OpenAI's responses and chunks."""

import dataclasses
import functools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from specstep.apps.server.errors import ApiError
from specstep.apps.server.logprobs import LogprobWriter
from specstep.apps.server.protocol import Body, ChatBody, CompletionBody
from specstep.apps.server.writing import DONE, to_events
from specstep.core.outputs import CompletionOutput, RequestOutput, ToolCall
from specstep.core.results import SpeculationStats, TokenLogprobs
from specstep.core.text import Detokenizer
from specstep.executor.job import Job

Json = dict[str, Any]

_ROLE = {"role": "assistant"}
_MANY_TOKENS = 2**14


class _Unsent:
    """What a choice has gained since its last chunk."""

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.reasoning: list[str] = []
        self.calls: list[ToolCall] = []
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, output: CompletionOutput) -> None:
        self._pieces.append(output.text)
        self.token_ids += output.token_ids
        self.calls += output.tool_calls
        if output.reasoning_content:
            self.reasoning.append(output.reasoning_content)
        self.logprobs += output.logprobs or ()
        self.finish_reason, self.stop_reason = output.finish_reason, output.stop_reason


class Answer:
    """Gathers a request's results, and gives out what is new as chunks or all of it at the end."""

    id_header = "x-request-id"

    def __init__(self, body: Body, jobs: list[Job], model: str, writer: LogprobWriter) -> None:
        self._body, self._jobs, self._writer = body, jobs, writer
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self.id = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._places = {job.submission.request_id: place for place, job in enumerate(jobs)}
        self._latest: dict[int, RequestOutput] = {}
        self._unsent: dict[int, _Unsent] = {}
        self._begun: set[int] = set()
        self._cursors: dict[int, _TextCursor] = {}
        self._echoes: dict[int, tuple[str, list[int]]] = {}
        self._num_calls: dict[int, int] = {}
        self._num_tokens = self._num_reasoning_tokens = 0

    @property
    def is_slow_to_write(self) -> bool:
        """Whether it holds so much for each token that the event loop should not write it."""
        body, params = self._body, self._jobs[0].submission.params
        has_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
        echoes = isinstance(body, CompletionBody) and body.echo
        return has_logprobs or echoes or (self._num_tokens > _MANY_TOKENS and not body.stream)

    def add(self, parts: list[RequestOutput]) -> None:
        """Takes in parts of the jobs' streams."""
        for part in parts:
            place = self._places[part.request_id]
            self._latest[place] = part
            for output in part.outputs:
                self._num_tokens += len(output.token_ids)
                self._num_reasoning_tokens += output.num_reasoning_tokens
                self._unsent.setdefault(place * self._body.n + output.index, _Unsent()).add(output)

    def whole(self) -> Json:
        """Returns the response of a request that does not stream."""
        choices = list(self._take_choices())
        return self._head | {"choices": choices, **self._totals()}

    def events(self, *, is_long: bool) -> bytes:
        """Returns what a stream has gained."""
        return to_events(self._chunks(), is_long=is_long)

    def last_events(self, error: ApiError | None) -> bytes:
        """Returns a stream's end: its error, or its usage if `stream_options` asks for that."""
        if error:
            return to_events([error.body()]) + DONE
        has_usage = self._body.stream_options.include_usage
        return (
            to_events([self._head | {"choices": [], **self._totals()}] if has_usage else []) + DONE
        )

    def _chunks(self) -> Iterator[Json]:
        """Yields a chunk for each choice that has grown. A choice's last one counts the drafts."""
        options = self._body.stream_options
        totals = functools.cache(self._totals)
        for choice in [*self._openings(), *self._take_choices()]:
            chunk = self._head | {"choices": [choice]}
            if options.include_usage:
                chunk["usage"] = totals()["usage"] if options.continuous_usage_stats else None
            if choice["finish_reason"]:
                chunk["speculation"] = totals()["speculation"]
            yield chunk

    def _totals(self) -> Json:
        stats = sum((part.speculation for part in self._latest.values()), SpeculationStats())
        requests = (request for job in self._jobs for request in job.requests)
        predicted = sum((each.prediction_speculation for each in requests), SpeculationStats())
        num_prompt = sum(len(job.submission.token_ids) for job in self._jobs)
        num_cached = sum(part.num_cached_tokens for part in self._latest.values())
        usage = {
            "prompt_tokens": num_prompt,
            "completion_tokens": self._num_tokens,
            "total_tokens": num_prompt + self._num_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached},
            "completion_tokens_details": {
                "reasoning_tokens": self._num_reasoning_tokens,
                "accepted_prediction_tokens": predicted.accepted,
                "rejected_prediction_tokens": predicted.drafted - predicted.accepted,
            },
        }
        return {"usage": usage, "speculation": dataclasses.asdict(stats)}

    def _openings(self) -> list[Json]:
        """A chat starts with the role of each choice, in order: OpenAI's client counts on that."""
        if self._begun or not (self._unsent and isinstance(self._body, ChatBody)):
            return []
        opening = {"delta": _ROLE | {"content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self._body.n)]

    def _take_choices(self) -> Iterator[Json]:
        body = self._body
        for index in sorted(self._unsent):
            output, result = self._unsent.pop(index), self._latest[index // body.n]
            is_first = index not in self._begun
            self._begun.add(index)
            choice: Json = {"index": index}
            if isinstance(body, ChatBody):
                choice |= self._chat_fields(body, index, output)
            else:
                choice |= self._completion_fields(body, index, output, result, is_first)
            choice |= {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
            if body.return_token_ids:
                choice["token_ids"] = iter(output.token_ids)
            if body.prompt_logprobs is not None and is_first:
                choice["prompt_logprobs"] = self._writer.by_token_id(result.prompt_logprobs or ())
            yield choice

    def _chat_fields(self, body: ChatBody, index: int, output: _Unsent) -> Json:
        content: Json = {"content": output.text}
        logprobs = None
        if output.reasoning:
            content["reasoning_content"] = "".join(output.reasoning)
        if output.calls:
            first = self._num_calls.get(index, 0)
            self._num_calls[index] = first + len(output.calls)
            content["content"] = output.text or None
            content["tool_calls"] = [
                ({"index": place} if body.stream else {}) | dataclasses.asdict(call)
                for place, call in enumerate(output.calls, first)
            ]
        if body.logprobs:
            logprobs = self._writer.for_chat(output.token_ids, output.logprobs, body.top_logprobs)
        if body.stream:
            return {"delta": content, "logprobs": logprobs}
        return {"message": _ROLE | content, "logprobs": logprobs}

    def _completion_fields(
        self,
        body: CompletionBody,
        index: int,
        output: _Unsent,
        result: RequestOutput,
        is_first: bool,
    ) -> Json:
        writer, prompt = self._writer, result.prompt_token_ids
        echoes = body.echo and is_first
        echo, echo_offsets = self._echo(body, result) if echoes else ("", [])
        if body.logprobs is None:
            return {"text": echo + output.text, "logprobs": None}

        if is_first:
            detokenizer = Detokenizer(writer.tokenizer, prompt, body.skip_special_tokens)
            self._cursors[index] = _TextCursor(detokenizer, len(echo))
        tokens, offsets = output.token_ids, self._cursors[index].advance(output.token_ids)
        positions: list[Any] = output.logprobs
        if echoes:
            tokens, offsets = prompt + tokens, echo_offsets + offsets
            positions = [*(result.prompt_logprobs or ()), *positions]
        logprobs = writer.for_completion(tokens, positions, offsets, body.logprobs)
        return {"text": echo + output.text, "logprobs": logprobs}

    def _echo(self, body: CompletionBody, result: RequestOutput) -> tuple[str, list[int]]:
        """Returns a prompt's text and where its tokens start, worked out once for its samples."""
        if result.request_id not in self._echoes:
            writer, prompt = self._writer, result.prompt_token_ids
            text = writer.tokenizer.decode(prompt) if result.prompt is None else result.prompt
            offsets = [] if body.logprobs is None else writer.prompt_offsets(prompt, text)
            self._echoes[result.request_id] = text, offsets
        return self._echoes[result.request_id]


@dataclasses.dataclass
class _TextCursor:
    """Follows where each token of an output starts in its choice's text."""

    detokenizer: Detokenizer
    length: int

    def advance(self, tokens: list[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self.length)
            self.length += len(self.detokenizer.push(token))
        return offsets
