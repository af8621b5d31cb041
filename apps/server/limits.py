"""What one request may ask for, and how much the server holds at once."""

from dataclasses import dataclass

MAX_JSON_DEPTH = 128
# In one body. A larger limit on its bytes raises both.
MAX_JSON_VALUES = 2**21
MAX_JSON_COMPOUNDS = 2**17
# Of a client's name for something, when an error quotes it.
MAX_NAME_CHARACTERS = 100
MAX_SAMPLES = 128
MAX_CHOICES = 256
MAX_MESSAGES = 8192
MAX_TOOLS = 512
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
MAX_TOKENIZED = 2**18
# In bodies of the largest size.
MAX_HELD_BODIES = 32


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """The limits that depend on the model or on flags.

    Attributes:
        vocab_size: The number of token ids.
        max_seq_len: The context limit.
        num_places: The choices that may run and wait.
        max_body_bytes: The size of a request's body.
        client_timeout: Seconds for a client to send its headers, to send its body, or to read on.
    """

    vocab_size: int
    max_seq_len: int
    num_places: int
    max_body_bytes: int
    client_timeout: float

    @property
    def max_values(self) -> int:
        """The most values of any kind in a body."""
        return max(MAX_JSON_VALUES, self.max_body_bytes // 4)

    @property
    def max_compounds(self) -> int:
        """The most strings, arrays and objects in a body. A `logit_bias` may name every token."""
        return max(MAX_JSON_COMPOUNDS, self.max_body_bytes // 64) + self.vocab_size

    @property
    def max_tokenized(self) -> int:
        """The most characters to tokenise, or tokens to decode. Clients ask whether a text fits."""
        return max(MAX_TOKENIZED, 16 * self.max_seq_len)

    @property
    def rules(self) -> dict[str, str]:
        """In words, the limits on the fields that are most often too large."""
        return {
            "prompt": f"the number of prompts times n must be from 1 to {MAX_CHOICES}, and each "
            f"must fit the context limit of {self.max_seq_len} tokens",
            "logit_bias": f"logit_bias may name at most the vocabulary's {self.vocab_size} ids",
            "messages": f"there may be at most {MAX_MESSAGES} messages",
            "input": f"there may be at most {MAX_MESSAGES} items",
            "tools": f"there may be at most {MAX_TOOLS} tools",
        }
