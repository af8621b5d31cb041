"""Fits a model's weights and KV cache into a device's memory."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from specstep.core.errors import ModelLoadError
from specstep.models.architecture import Architecture
from specstep.models.options import EngineOptions
from specstep.ops.backend import KvPages
from specstep.ops.formats import GgufBlocks, Matrix

SMALLER_WEIGHTS = 'use quantization="int8" or "int4", or a smaller model'

# The rest is for activations and a second model. On a CPU the first model's untouched pages still
# look free when the second is sized, so two shares together must leave room.
_CPU_SHARE = 0.35
_GPU_SHARE = 0.6

# The folder, the limit, the usage, and the entry of memory.stat for what can be reclaimed.
_CGROUP_LAYOUTS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class DoesNotFitError(ModelLoadError):
    """A sound model does not fit the memory or the options. The message does not name it."""


def cgroup_room(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int | None:
    """Returns the bytes left under the tightest memory limit on this process, if it has any."""
    try:
        entries = [line.split(":", 2) for line in membership.read_text().splitlines()]
    except OSError:
        return None
    rooms = []
    for _, controllers, name in entries:
        group = Path(name.lstrip("/"))
        for folder, *files in _CGROUP_LAYOUTS:
            if folder in controllers.split(","):
                rooms += [_room_in(mount / folder / g, *files) for g in (group, *group.parents)]
    return min((room for room in rooms if room is not None), default=None)


def _room_in(group: Path, limit_file: str, usage_file: str, reclaimable: str) -> int | None:
    try:
        room = int((group / limit_file).read_text()) - int((group / usage_file).read_text())
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return max(room + int(stats.get(reclaimable, 0)), 0)
    except (OSError, ValueError):  # No such group here, or its limit is "max".
        return None


def available_bytes(device: torch.device) -> int:
    """Returns how much more memory this process can use on a device."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    available, room = psutil.virtual_memory().available, cgroup_room()
    return available if room is None else min(available, room)


def return_freed_memory() -> None:
    """Makes glibc give back the holes in its heap, which weights and caches are too big to fill."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def check_weights_fit(model: Architecture, sample: Matrix, options: EngineOptions) -> None:
    """Refuses weights that cannot fit, since the system would kill us without saying why.

    Args:
        model: Their number.
        sample: One matrix, which is stored as most are.
        options: How they are to be held.
    """
    itemsize = sample.nbytes / sample.shape.numel()
    if options.quantization:
        itemsize = int(options.quantization.removeprefix("int")) / 8
    elif isinstance(sample, GgufBlocks) and options.device.type != "cpu":
        itemsize = sample.dtype.itemsize
    needed = model.num_matrix_weights * itemsize // options.communicator.size
    available = available_bytes(options.device)
    if needed > available:
        raise DoesNotFitError(
            f"the weights need {needed / 1e9:.1f} GB, but {options.device} has "
            f"{available / 1e9:.1f} GB free; {SMALLER_WEIGHTS}"
        )


@contextmanager
def explain_full_memory(device: torch.device, what: str, advice: str) -> Iterator[None]:
    """Turns a failed allocation into an error that says what to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch's CPU allocator raises a plain RuntimeError.
        is_full = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if is_full or "can't allocate memory" in str(error):
            raise DoesNotFitError(f"{device} has too little memory for {what}; {advice}") from error
        raise


def choose_max_seq_len(limits: tuple[int, int], options: EngineOptions) -> int:
    """Returns the longest sequence, given the model's default and its limit."""
    default, limit = limits
    max_seq_len = options.max_seq_len or default
    if max_seq_len > limit:
        raise DoesNotFitError(f"max_seq_len is {max_seq_len}, but the model's limit is {limit}")
    return max_seq_len


def count_pages(token_bytes: int, max_seq_len: int, options: EngineOptions) -> int:
    """Chooses the cache's size, the same on every rank, given what a token takes on this one."""
    page_size, communicator = options.page_size, options.communicator
    available = available_bytes(options.device)
    page_bytes = max(token_bytes, 1) * page_size
    wanted = options.kv_cache_tokens and -(-options.kv_cache_tokens // page_size)
    if wanted and options.cache_fraction is None:
        fit = min(communicator.all_gather(available // page_bytes))
        if wanted > fit:
            raise DoesNotFitError(
                f"{options.device} has free memory for a KV cache of {fit * page_size} tokens, "
                f"not {options.kv_cache_tokens}; lower kv_cache_tokens"
            )
        return wanted

    # Ranks on CPUs are taken to share one host's memory.
    share = (options.cache_fraction or _CPU_SHARE) / communicator.size
    if options.device.type == "cuda":
        gpu = str(torch.cuda.get_device_properties(options.device).uuid)
        share = (options.cache_fraction or _GPU_SHARE) / communicator.all_gather(gpu).count(gpu)
    fit = min(communicator.all_gather(int(available * share) // page_bytes))
    if not fit:
        advice = "raise free_gpu_memory_fraction" if options.cache_fraction else SMALLER_WEIGHTS
        raise DoesNotFitError(
            f"the weights leave no memory on {options.device} for a KV cache; {advice}"
        )
    if wanted:
        return min(fit, wanted)
    if options.max_cache_tokens is not None:
        fit = min(fit, -(-options.max_cache_tokens // page_size))
    return min(fit, options.max_batch_size * -(-max_seq_len // page_size))


def cache_dtype(
    stored: torch.dtype, options: EngineOptions, is_quantised: bool = False
) -> torch.dtype:
    """Chooses the type of keys and values, given that of the stored weights."""
    if options.device.type != "cpu":
        return stored
    return torch.float16 if options.quantization or is_quantised else torch.float32


def allocate_pages(
    model: Architecture, kv_width: int, num_pages: int, dtype: torch.dtype, options: EngineOptions
) -> list[KvPages]:
    """Allocates each layer's pages. They are not cleared, so a CPU pays only for those it uses."""
    shape = (num_pages, kv_width // model.head_dim, options.page_size * model.head_dim)

    def pages() -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=options.device)

    return [KvPages(pages(), pages(), options.page_size) for _ in model.windows]
