"""What all bodies are made of: objects that drop no field in silence, and errors that name one."""

import functools
import json
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from specstep.apps.server import limits
from specstep.apps.server.errors import ApiError

T = TypeVar("T")
# Without `fail_fast`, a long list of bad items would make an error object for each.
List = Annotated[list[T], Field(fail_fast=True)]
TokenId = Annotated[int, Field(ge=0)]
ShortText = Annotated[str, Field(max_length=limits.MAX_STRING_CHARACTERS)]
ShortTexts = List[ShortText]
Schema = dict[str, Any]

ANY = None
# llama-server's clients send it for a random seed, and for no limit on tokens.
UNSET = -1


_MAX_FAULT_CHARACTERS = 300  # A fault may quote the value.


class JsonObject(BaseModel):
    """A JSON object in which `null` means unset, and no field is dropped in silence."""

    model_config = ConfigDict(strict=True, protected_namespaces=())

    # Fields that we do not have, and the values with which they ask for nothing.
    harmless: ClassVar[dict[str, tuple[Any, ...] | None]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = _field_names(cls)
        given = {name: value for name, value in data.items() if value is not None}
        for name in (name for name in given if name not in known):
            values = cls.harmless.get(name, ())
            if values is not ANY and given[name] not in values:
                name = name[: limits.MAX_NAME_CHARACTERS]
                other = f" other than {' or '.join(map(json.dumps, values))}" if values else ""
                message = f"{name!r}{other} is not supported"
                raise ApiError(400, message, param=name, code="unsupported_parameter")
        return given


@functools.cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


class RequestBody(JsonObject):
    """A whole body."""

    model: str | None = None

    @classmethod
    def read(cls, data: dict[str, Any]) -> Self:
        """Checks a body's fields, or raises an `ApiError` that names the first one at fault."""
        unset = (name for name in ("seed", "max_tokens") if data.get(name) == UNSET)
        data = data | dict.fromkeys(unset)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _describe(error) from None


def _describe(error: ValidationError) -> ApiError:
    """Words the most specific fault: of a union's, that of the form which came closest."""
    faults = error.errors(include_url=False, include_input=False, include_context=False)
    faults = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(faults, key=lambda fault: (len(fault["loc"]), not fault["type"].endswith("_type")))
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step}"
        for step in fault["loc"]
        if isinstance(step, int) or (step.isidentifier() and step != "str")  # Not a union's form.
    )
    path = "".join(steps).lstrip(".")
    return ApiError(400, f"{path}: {fault['msg'][:_MAX_FAULT_CHARACTERS]}", param=path)
