"""The one generator behind every draw without a seed."""

import functools

import torch
from torch import Tensor

from specstep.core.validation import check_int
from specstep.sampler.checks import check_device

DEFAULT_SEED = 42


def check_seed(name: str, seed: int) -> int:
    """Returns `seed` if it fits in 64 bits, signed or not."""
    return check_int(name, seed, -(2**63), 2**64 - 1)


def draw_key(generator: torch.Generator | None, device: torch.device) -> Tensor:
    """Draws a `[1]` int64 Philox key on the device, without waiting for it."""
    return torch.randint(-(2**63), 2**63 - 1, (1,), generator=generator, device=device)


@functools.cache
def unused_key(device: torch.device) -> Tensor:
    """The key of a call whose entries are all greedy or seeded."""
    return torch.zeros(1, dtype=torch.int64, device=device)


class GlobalGenerator:
    """A seed, and the generator that is made from it once the device is known."""

    def __init__(self, seed: int = DEFAULT_SEED) -> None:
        self._seed = seed
        self._generator: torch.Generator | None = None

    def on(self, device: torch.device) -> torch.Generator:
        """Returns the generator, which stays on the first device asked for."""
        if self._generator is None:
            self._generator = torch.Generator(device).manual_seed(self._seed)
        check_device("the logits, like the sampler's generator,", device, self._generator.device)
        return self._generator

    def reseed(self, seed: int) -> None:
        """Starts again from `seed`."""
        self._seed = seed
        if self._generator is not None:
            self._generator.manual_seed(seed)
