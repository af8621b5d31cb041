"""The one generator behind every draw without a seed."""

import functools
import zlib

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

    def digest(self) -> int:
        """Returns a number that differs where the coming draws would. It waits for no device."""
        if self._generator is None:
            return self._seed
        return zlib.crc32(self._generator.get_state().numpy().data)

    def snapshot(self) -> tuple[int, str, Tensor | None]:
        """Returns the seed, the kind of device and the state, for another rank to `restore`."""
        if self._generator is None:
            return self._seed, "cpu", None
        return self._seed, self._generator.device.type, self._generator.get_state()

    def restore(self, snapshot: tuple[int, str, Tensor | None]) -> None:
        """Goes on from a snapshot."""
        self._seed, device_type, state = snapshot
        if state is None:
            self._generator = None
        else:
            self.on(torch.device(device_type)).set_state(state)

    def reseed(self, seed: int) -> None:
        """Starts again from `seed`."""
        self._seed = seed
        if self._generator is not None:
            self._generator.manual_seed(seed)
