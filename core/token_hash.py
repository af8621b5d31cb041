"""The rolling 64-bit hash of a sequence, which keys its noise and names it between ranks."""

from collections.abc import Iterable

MULTIPLIER = 0x5851F42D4C957F2D


def extend_hash(value: int, tokens: Iterable[int]) -> int:
    """Returns the hash of a sequence whose hash was `value`, after more tokens. It starts at 0."""
    for token in tokens:
        value = (value + token + 1) * MULTIPLIER & 0xFFFFFFFFFFFFFFFF
        value ^= value >> 32
    return value
