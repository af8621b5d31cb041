"""What one request may ask for, and how much the server holds at once."""

from dataclasses import dataclass

MAX_JSON_DEPTH = 128
MAX_SAMPLES = 128
MAX_CHOICES = 256
MAX_MESSAGES = 8192
MAX_STOP_STRINGS = 64
MAX_BAD_WORDS = 256
MAX_STRING_CHARACTERS = 1024
# Over all choices, since each checks the words at every step.
MAX_BAD_WORD_CHARACTERS = 2**16
MAX_STOP_TOKEN_IDS = 1024
MAX_TOP_LOGPROBS = 20
# With these, no options can push a logit past the largest float.
MAX_PENALTY = 2
MAX_BIAS = 10**6
# Each takes a few hundred bytes until its answer has been sent.
MAX_LOGPROB_ENTRIES = 2**21
# In bodies of the largest size.
MAX_HELD_BODIES = 32


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits that have flags.

    Attributes:
        max_body_bytes: The size of a request's body.
        max_queue: The choices that may wait beside a full batch.
        client_timeout: Seconds for a client to send its headers, to send its body, or to read on.
        step_timeout: Seconds after which a step counts as stuck; `None` suits it to the model.
    """

    max_body_bytes: int
    max_queue: int
    client_timeout: float
    step_timeout: float | None
