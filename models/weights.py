"""Where a model's tensors come from: safetensors files, or a random generator."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specstep.models.files import ModelFiles, one_line

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_DIGEST_BLOCKS = 4
_DIGEST_BLOCK_BYTES = 16384


def digest_tensor(tensor: Tensor) -> str:
    """Hashes a tensor's type, shape and bytes: all of a small one, samples of a large one."""
    data = tensor.reshape(-1).view(torch.uint8)
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    stride = max(len(data) // _DIGEST_BLOCKS, _DIGEST_BLOCK_BYTES)
    for start in range(0, len(data), stride):
        digest.update(data[start : start + _DIGEST_BLOCK_BYTES].cpu().numpy().tobytes())
    return digest.hexdigest()


class WeightSource(Protocol):
    """Tensors by their names in a transformers checkpoint."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a tensor that must have this shape, in one of `FLOAT_DTYPES`."""


class SafetensorsWeights(Mapping[str, Tensor]):
    """A checkpoint's tensors, in one file or several.

    Each tensor is a view of its own mapping of the file. So only the parts that are used are read,
    and they leave memory with the tensor.

    Attributes:
        paths: The file that holds each tensor.
    """

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self.paths: dict[str, Path] = {}
        for path in self._find_shards():
            with self._open(path) as shard:
                self.paths.update(dict.fromkeys(shard.keys(), path))

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)

    def __contains__(self, name: object) -> bool:
        return name in self.paths

    def __getitem__(self, name: str) -> Tensor:
        with self._open(self.paths[name]) as shard:
            return shard.get_tensor(name)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """See `WeightSource.read`."""
        if name not in self:
            raise self._files.error(f"its weights lack the tensor {name}")
        tensor = self[name]
        if tensor.shape != shape:
            raise self._files.error(
                f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        if tensor.dtype not in (*FLOAT_DTYPES, torch.float64):
            raise self._files.error(f"{name} is stored as {tensor.dtype}, which is not supported")
        return tensor.float() if tensor.dtype == torch.float64 else tensor

    def digest(self, name: str) -> str:
        """Hashes one of the tensors."""
        return digest_tensor(self[name])

    def _find_shards(self) -> list[Path]:
        files = self._files
        # An index that is already here saves asking the hub for a file that does not exist.
        if files.commit is None or not (files.folder / INDEX_FILE).exists():
            single = files.find(SINGLE_FILE)
            if single is not None:
                return [single]
        index = files.read_json(INDEX_FILE)
        if index is None:
            pickled = any((files.folder / name).exists() for name in PICKLE_FILES)
            found = "its weights are pickled" if pickled else f"found no {SINGLE_FILE}"
            raise files.error(f"{found}; only safetensors are read, since a pickle can run code")
        shard_of = index.get("weight_map")
        if not (isinstance(shard_of, dict) and all(isinstance(s, str) for s in shard_of.values())):
            raise files.error(f"{INDEX_FILE} has no weight_map from tensors to files")
        shards = []
        for filename in sorted(set(shard_of.values())):
            path = files.find(filename)
            if path is None:
                raise files.error(f"{filename}, which {INDEX_FILE} names, is missing")
            shards.append(path)
        return shards

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, framework="pt") as shard:
                yield shard
        except SafetensorError as error:
            reason = f"{path.name} is truncated or damaged: {one_line(error)}"
            raise self._files.error(reason) from error
        except (OSError, RuntimeError) as error:
            raise self._files.error(f"{path.name} cannot be read: {one_line(error)}") from error


class RandomWeights:
    """A `WeightSource` that draws each tensor on a device, from a seed and the tensor's name."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self._device = device
        self._dtype = dtype
        self._seed = seed

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """See `WeightSource.read`. Matrices keep their input's scale."""
        generator = torch.Generator(self._device)
        generator.manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        return tensor.normal_(mean, shape[-1] ** -0.5, generator=generator)
