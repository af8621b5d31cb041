"""One model's way of chatting: what its prompts show, and how its answers are read."""

import inspect
import json
from functools import cached_property, partial
from typing import Any

from specstep.chat import history
from specstep.chat.encoder import ChatEncoder
from specstep.chat.formats import HERMES, LLAMA3, MISTRAL, CallFormat, Parsers, lists_tools
from specstep.chat.grammar import compose
from specstep.chat.markers import Markers
from specstep.chat.options import ChatOptions
from specstep.chat.parser import Parser
from specstep.chat.reader import ChatReader
from specstep.chat.reply import Reply
from specstep.chat.shipped import ShippedParser, shipped_reasoning
from specstep.core.errors import RequestError
from specstep.core.sampling_params import GuidedDecodingParams
from specstep.models.tokenizer import count_ids

# What transformers passes on beside `apply_chat_template`'s own arguments.
_TAKEN_NAMES = frozenset({"self", "messages", "conversations"})


class ChatTemplate:
    """A tokenizer's chat template, with the formats that go with it. Any thread may call it.

    Attributes:
        encoder: Tokenises what `render` returns.
        parsers: The formats that the caller has named.
        source: The template that is used with tools.
        call_format: How the model writes calls, if that is known.
        reasoning: How it writes its reasoning, if it does.
        ships_parser: Whether answers are read by the model's own response template.
    """

    def __init__(self, tokenizer: Any, parsers: Parsers) -> None:
        self.encoder, self._tokenizer = ChatEncoder(tokenizer), tokenizer
        source = tokenizer.chat_template
        self._has_several = isinstance(source, dict)
        if self._has_several:
            source = source.get("tool_use") or source.get("default") or ""
        self.source, self.parsers = source, parsers
        added = tokenizer.added_tokens_decoder
        names = {token.content for token in added.values()}
        self.call_format = parsers.call_format(source, names)
        self.reasoning = parsers.reasoning_format(source)
        self._lists_tools = lists_tools(source)
        # Earlier calls must be in the form that we have asked for, if the request was ours.
        has_syntax = self._lists_tools or (self.call_format or HERMES).marker in source
        self._shows_calls = has_syntax and "tool_calls" in source
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._taken_names = (_TAKEN_NAMES | arguments.keys()) - {"documents"}

        shipped = getattr(tokenizer, "response_template", None) if parsers == Parsers() else None
        self.ships_parser = bool(shipped)
        if shipped:
            self.reasoning = shipped_reasoning(shipped) or self.reasoning
            patterns = json.dumps(shipped, ensure_ascii=False).replace("\\", "")
            self._shipped_markers = Markers(added, (name for name in names if name in patterns))
        own = [self.reasoning.start, self.reasoning.end] if self.reasoning else []
        self._markers = Markers(added, [*own, *(self.call_format or HERMES).markers])

    def render(self, messages: list[history.Message], options: ChatOptions) -> str:
        """Returns a prompt's text for `encoder`, or raises `ValueError`."""
        if taken := options.variables.keys() & self._taken_names:
            raise RequestError(f"chat_template_kwargs may not set {min(taken)!r}")
        form, uses_tools = self.call_format or HERMES, history.uses_tools(messages)
        if any(each["role"] == "system" for each in messages[1:]) and not self._shows_late_system:
            messages = history.with_one_system_message(messages)
        if uses_tools:
            messages = history.with_ordered_results(history.with_parsed_calls(messages))
            if form.name == MISTRAL.name:
                messages = history.with_short_ids(messages)
            if form.name == LLAMA3.name:
                messages = history.with_single_calls(messages)
        if options.continues and "tool_calls" in messages[-1]:
            raise RequestError("continue_final_message cannot go on from a message with tool_calls")
        # First, so that the markers that are added below stay control tokens.
        messages, tools, variables = self.encoder.quote(
            [messages, options.tools, options.variables]
        )
        if uses_tools and not self._shows_calls:
            messages = history.with_calls_as_text(messages, form)
        if tools and not self._lists_tools:
            messages = history.with_instruction(messages, tools, form, self._takes_system)
            tools = []
        # Of several templates, a list chooses the one for tools, even an empty list.
        has_list = tools or (uses_tools and self._has_several)
        return self.encoder.apply(
            messages,
            tools=tools if has_list else None,
            add_generation_prompt=options.prompts,
            continue_final_message=options.continues,
            **variables,
        )

    def plan(
        self, prompt: str, options: ChatOptions, guide: GuidedDecodingParams | None
    ) -> tuple[GuidedDecodingParams | None, ChatReader | None]:
        """Returns the form of the answer to what `render` gave, and what reads it, if anything."""
        if not (options.functions or self.reasoning or self.ships_parser):
            return guide, None
        is_free = not (options.is_strict or guide)
        form = self._call_format(options, is_free)
        reasoning, is_reasoning = self.reasoning, False
        if reasoning:
            is_reasoning = self.encoder.ends_with(prompt, reasoning.start)
            is_over = options.continues or self.encoder.ends_with(prompt, reasoning.end)
            reasoning = None if is_over and not is_reasoning else reasoning
        has_budget = reasoning and options.reasoning_budget is not None
        size = self._vocab_size if has_budget else 0
        guide = compose(guide, options, self._markers, form, reasoning, is_reasoning, size)
        written = self.encoder.as_written(prompt)
        # A grammar writes the syntax that our own parser reads.
        if self.ships_parser and is_free:
            return guide, self._shipped_reader(written, options)
        markers = self._markers

        def make_parser(reply: Reply) -> Parser:
            return Parser(reply, markers, options.functions, form, reasoning, is_reasoning)

        return guide, ChatReader(options, markers, make_parser, written)

    @cached_property
    def _takes_system(self) -> bool:
        """Gemma 2's template and Mistral's first ones refuse that role."""
        return self._shows_system("system", "user")

    @cached_property
    def _shows_late_system(self) -> bool:
        """Qwen3.5's template refuses one that is not the first, and SmolLM3's leaves it out."""
        return self._shows_system("user", "assistant", "system", "user")

    @cached_property
    def _vocab_size(self) -> int:
        return count_ids(self._tokenizer)

    def _shows_system(self, *roles: str) -> bool:
        try:
            text = self.encoder.apply([{"role": role, "content": f"({role})"} for role in roles])
        except RequestError:
            return False
        return "(system)" in text

    def _call_format(self, options: ChatOptions, is_free: bool) -> CallFormat | None:
        if not options.functions:
            return None
        if options.is_required:  # The grammar leaves the model no other syntax.
            return self.call_format or HERMES
        if not (self.call_format or (self.ships_parser and is_free)):
            what = "strict tools, or tools beside a form," if self.ships_parser else "tools"
            raise RequestError(
                f"this model's format of calls is not known, so {what} need tool_choice to be "
                '"required" or a function; or name a format with tool_call_parser'
            )
        return self.call_format

    def _shipped_reader(self, prompt: str, options: ChatOptions) -> ChatReader:
        markers = self._shipped_markers
        parser = partial(
            ShippedParser,
            markers=markers,
            options=options,
            tokenizer=self._tokenizer,
            prompt=prompt,
        )
        try:  # Here, where a failure harms no other request.
            parser(Reply(options, str))
        except Exception as error:
            raise RequestError(
                f"the model's response template cannot be used: {error}; "
                "name a format with tool_call_parser"
            ) from error
        return ChatReader(options, markers, parser, prompt)
