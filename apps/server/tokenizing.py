"""The routes that only use the tokenizer, in vLLM's form."""

from typing import Any, Self

from pydantic import Field, model_validator

from specstep.apps.server import limits
from specstep.apps.server.conversation import ChatFields, Message
from specstep.apps.server.errors import ApiError
from specstep.apps.server.fields import List, RequestBody, TokenId
from specstep.apps.server.messages.body import CountBody
from specstep.apps.server.order import as_bad_request, chat_options
from specstep.apps.server.service import Service
from specstep.core.validation import check_vocabulary


class TokenizeBody(ChatFields, RequestBody):
    """The body of `/tokenize`: a `prompt`, or `messages` with a chat's other fields."""

    prompt: str | None = None
    messages: List[Message] = Field(default_factory=list, max_length=limits.MAX_MESSAGES)
    add_special_tokens: bool | None = Field(None, description="By default, only for a `prompt`.")
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.prompt is None and not self.messages:
            raise ApiError(400, "give a prompt or messages", param="prompt")
        others = self.model_fields_set & ChatFields.model_fields.keys()
        if self.prompt is not None and others:
            raise ApiError(400, f"{min(others)!r} does not go with a prompt", param=min(others))
        if self.messages and self.add_special_tokens:
            message = "add_special_tokens does not go with messages; their template adds them"
            raise ApiError(400, message, param="add_special_tokens")
        return self


class DetokenizeBody(RequestBody):
    """The body of `/detokenize`."""

    tokens: List[TokenId]


def tokenize(service: Service, body: TokenizeBody) -> dict[str, Any]:
    """Gives the tokens that a completion or a chat would be run on, even if they are too many."""
    tokenizer = service.llm.tokenizer
    if body.prompt is None:
        tokens = _chat_tokens(service, body)
    else:
        _check_length(service, "prompt", len(body.prompt), "characters")
        adds = body.add_special_tokens is not False
        tokens = tokenizer.encode(body.prompt, add_special_tokens=adds, verbose=False)
    names = iter(tokenizer.convert_ids_to_tokens(tokens)) if body.return_token_strs else None
    limit = service.llm.max_seq_len
    return {
        "count": len(tokens),
        "max_model_len": limit,
        "tokens": iter(tokens),
        "token_strs": names,
    }


def count_tokens(service: Service, body: CountBody) -> dict[str, Any]:
    """Counts the tokens of the prompt that `/v1/messages` would make."""
    return {"input_tokens": len(_chat_tokens(service, body.as_chat()))}


def detokenize(service: Service, body: DetokenizeBody) -> dict[str, Any]:
    """Gives the text of tokens."""
    _check_length(service, "tokens", len(body.tokens), "items")
    with as_bad_request():
        check_vocabulary("tokens", body.tokens, service.bounds.vocab_size)
    return {"prompt": service.llm.tokenizer.decode(body.tokens)}


def describe(service: Service) -> dict[str, Any]:
    """Describes the tokenizer. Its own settings would show where its files are."""
    llm, tokenizer = service.llm, service.llm.tokenizer
    template = llm.chat_jobs.template if tokenizer.chat_template else None
    calls, reasoning = template and template.call_format, template and template.reasoning
    return {
        "tokenizer_class": type(tokenizer).__name__,
        "vocab_size": len(tokenizer),
        "max_model_len": llm.max_seq_len,
        **tokenizer.special_tokens_map,
        "chat_template": tokenizer.chat_template,
        "has_response_template": bool(template and template.ships_parser),
        "tool_call_parser": calls and calls.name,
        "reasoning_parser": reasoning and reasoning.name,
    }


def _chat_tokens(service: Service, body: ChatFields) -> list[int]:
    with as_bad_request():
        chat = service.llm.chat_jobs
        text = chat.render(body.conversation, chat_options(body, chat.template), must_fit=False)
        _check_length(service, "messages", len(text), "characters")
        return chat.template.encoder.encode(text)


def _check_length(service: Service, name: str, length: int, unit: str) -> None:
    if length > (limit := service.bounds.max_tokenized):
        raise ApiError(400, f"{name} has {length} {unit}, and the limit is {limit}", param=name)
