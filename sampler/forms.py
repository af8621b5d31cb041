"""Writes the form of an output in llguidance's Lark."""

import json
import re
from dataclasses import dataclass
from typing import Any

from specstep.core.errors import RequestError
from specstep.core.sampling_params import GuidedDecodingParams
from specstep.sampler.json_schema import schema_text

MAX_GRAMMAR_CHARACTERS = 256 * 1024


@dataclass(frozen=True, kw_only=True)
class ComposedForm(GuidedDecodingParams):
    """A form that is made of others, as a chat's is of its reasoning and its calls.

    Attributes:
        kind: What an error calls it.
        lark: What the whole output matches, and on further lines the rules that this names.
    """

    kind: str
    lark: str

    def __post_init__(self) -> None:
        """It sets none of the other forms."""


def lark_of(guide: GuidedDecodingParams) -> tuple[str, str]:
    """Returns the kind of a form and the body of its rule, or raises `RequestError`."""
    if isinstance(guide, ComposedForm):
        kind, source = guide.kind, guide.lark
    elif guide.regex is not None:
        kind, source = "regex", guide.regex
    elif guide.choice is not None:
        literals = (json.dumps(choice).replace("\x7f", r"\u007f") for choice in guide.choice)
        kind, source = "choice", "CHOICE\nCHOICE: " + " | ".join(literals)
    else:
        schema = {"type": "object"} if guide.json is None else guide.json
        try:
            kind, source = "JSON schema", "%json " + schema_text(schema)
        except ValueError as error:
            raise unusable("JSON schema", str(error)) from None
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise unusable(kind, f"it has more than {MAX_GRAMMAR_CHARACTERS} characters")
    if guide.regex is not None:
        source = f"/{import_llguidance().regex_to_lark(source, use_ascii='d')}/"
    return kind, source


def unusable(kind: str, cause: str) -> RequestError:
    """Builds the error for a form that cannot be compiled."""
    return RequestError(f"the {kind} cannot be used: {short_cause(cause)}")


def short_cause(cause: str) -> str:
    """Cuts one of llguidance's errors down to a line."""
    # What follows the cause is the parser's state, or the source in a form that nobody wrote.
    cause = re.split(r"\n *\d+ \| |<state>", cause)[0]
    cause = " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())
    cause = cause.replace("NoExtensionBias", "no text has this form")
    if len(cause) > 400:  # It may quote a whole pattern.
        cause = f"{cause[:200]} ... {cause[-200:]}"
    return cause


def import_llguidance() -> Any:
    """Returns the module, or raises a `RequestError` that says how to install it."""
    try:
        import llguidance
    except ImportError:
        raise RequestError(
            "guided_decoding, and required or strict tool calls, need llguidance: "
            'pip install "specstep[grammar]"'
        ) from None
    return llguidance
