"""Where a model's tensors come from: safetensors files, or a random generator."""

import hashlib
import json
import zlib
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specstep.models import refusals
from specstep.models.files import CONFIG, ModelFiles, one_line
from specstep.ops.formats import Matrix, Stored, dense

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
FLOAT_DTYPES = tuple(DTYPES.values())

_FLOAT_CODES = ("BF16", "F16", "F32", "F64")
_MATRIX_ENDINGS = ("weight", "weight_packed", "_blocks")
# Opening a file parses its whole header. With a tensor for each expert, to do that for every tensor
# would take far longer than packing. So a file this crowded is read this far through one mapping.
_CROWDED_TENSORS, _SHARED_BYTES = 1000, 128 << 20


def digest_tensor(tensor: Tensor) -> str:
    """Describes a tensor by its type, its shape and a checksum of all its bytes."""
    data = tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy()
    return f"{tensor.dtype}{list(tensor.shape)}{zlib.crc32(data.data):08x}"


def digest_weights(tensors: Mapping[str, Tensor], settings: Any) -> str:
    """Hashes tensors, together with settings that JSON can hold."""
    content = [settings, {name: digest_tensor(tensor) for name, tensor in tensors.items()}]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def find_spelling(name: str, stored: Container[str]) -> str | None:
    """Finds a tensor as transformers does: it may be saved with a `model.` less or more."""
    spellings = (name, name.removeprefix("model."), f"model.{name}")
    return next((spelling for spelling in spellings if spelling in stored), None)


def is_same(first: Matrix, second: Matrix) -> bool:
    """Says whether two matrices are plain tensors with equal values."""
    return isinstance(first, Tensor) and isinstance(second, Tensor) and first.equal(second)


class LazyWeights(Mapping[str, Any]):
    """Tensors whose names are known, and of which `__getitem__` reads one anew each time."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names


class WeightSource(Protocol):
    """Tensors by their names in a transformers checkpoint."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a tensor that must have this shape, in one of `FLOAT_DTYPES`."""

    def read_matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        """The same for a matrix that is to be packed, which may stay as it is stored."""
        return self.read(name, shape)

    def has(self, name: str) -> bool:
        """Says whether it holds a tensor that only some layouts of a model have."""
        return False


class SafetensorsWeights(LazyWeights):
    """A checkpoint's tensors, in one file or several.

    Each tensor is a view of a mapping of the file, which it shares with few others or none. So only
    the parts that are used are read, and they leave memory with those tensors.

    Attributes:
        paths: The file that holds each tensor.
    """

    def __init__(
        self,
        files: ModelFiles,
        *,
        shards: Sequence[Path] = (),
        prefers_index: bool = False,
        may_be_head: bool = False,
        may_be_quantised: bool = False,
    ) -> None:
        self._files = files
        self.paths: dict[str, Path] = {}
        self._codes: dict[str, str] = {}
        self._crowded: set[Path] = set()
        self._mapped: tuple[Path, Any, int] | None = None  # With the bytes that it has given.
        super().__init__(self.paths)
        for path in shards or self._find_shards(prefers_index):
            with self._naming(path), safe_open(path, framework="pt") as shard:
                self._add(path, shard)
        if not may_be_head and (reason := refusals.for_tensors(self)):
            raise files.error(reason)
        if not may_be_quantised:
            self.check_unquantised(self)

    def __getitem__(self, name: str) -> Tensor:
        path, mapped, self._mapped = self.paths[name], self._mapped, None
        with self._naming(path):
            if not (mapped and mapped[0] == path):
                mapped = path, safe_open(path, framework="pt"), 0
            _, shard, given = mapped
            tensor = shard.get_tensor(name)
        if path in self._crowded and given + tensor.nbytes < _SHARED_BYTES:
            self._mapped = path, shard, given + tensor.nbytes
        return tensor

    def check_unquantised(self, names: Iterable[str]) -> None:
        """Refuses weights that mean nothing without scales. transformers would just widen them."""
        for name in names:
            code = self._codes[name]
            if code not in _FLOAT_CODES and (code[0] == "F" or name.endswith(_MATRIX_ENDINGS)):
                kind = f"{name} is stored as {self[name].dtype}, with no scales that are known"
                raise self._files.error(refusals.quantised(kind))

    def _add(self, path: Path, shard: Any) -> None:
        if len(names := shard.keys()) > _CROWDED_TENSORS:
            self._crowded.add(path)
        for name in names:
            if name in self and digest_tensor(self[name]) != digest_tensor(shard.get_tensor(name)):
                places = f"{self.paths[name].name} and {path.name}"
                raise self._files.error(f"{places} hold different values for the tensor {name}")
            self.paths[name], self._codes[name] = path, shard.get_slice(name).get_dtype()

    def _find_shards(self, prefers_index: bool) -> list[Path]:
        files = self._files
        if not prefers_index and (single := files.find(SINGLE_FILE)):
            return [single]
        index = files.read_json(INDEX_FILE)
        if index is None:
            raise files.error(self._why_none())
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

    def _why_none(self) -> str:
        files = self._files
        names = files.names()
        if any(name in names for name in PICKLE_FILES):
            reason = "its weights are pickled; only safetensors are read, as a pickle can run code"
            if (files.read_json(CONFIG) or {}).get("num_hidden_layers") == 1:
                reason += ". With one layer it may be an EAGLE head; give that as the draft"
            return reason
        where = " in the cache, and the hub cannot be reached" if files.is_cache_only else ""
        return refusals.for_files(names) or f"found no {SINGLE_FILE}{where}"

    @contextmanager
    def _naming(self, path: Path) -> Iterator[None]:
        try:
            yield
        except SafetensorError as error:
            reason = f"{path.name} is truncated or damaged: {one_line(error)}"
            raise self._files.error(reason) from error
        except (OSError, RuntimeError) as error:
            raise self._files.error(f"{path.name} cannot be read: {one_line(error)}") from error


class DecoderSource(WeightSource):
    """A `WeightSource` over a checkpoint, which notes the tensors that are never asked for.

    Attributes:
        unused: The stored names of those.
    """

    def __init__(self, weights: Mapping[str, Matrix], files: ModelFiles) -> None:
        self._weights, self._files = weights, files
        self.unused = set(weights)

    def stored_name(self, name: str) -> str | None:
        """See `find_spelling`."""
        return find_spelling(name, self._weights)

    def has(self, name: str) -> bool:
        """See `WeightSource.has`."""
        return self.stored_name(name) is not None

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape that a tensor is stored in."""
        return tuple(self._take(name).shape)

    def read_integers(self, name: str, count: int) -> Tensor:
        """Returns a tensor that must be `[count]` integers, as int64."""
        tensor = dense(self._take(name))
        if tensor.shape != (count,) or tensor.is_floating_point():
            raise self._files.error(
                f"{name} must hold {count} integers, not {tensor.dtype} {list(tensor.shape)}"
            )
        return tensor.long()

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """See `WeightSource.read`."""
        return dense(self.read_matrix(name, shape))

    def read_matrix(self, name: str, shape: tuple[int, ...]) -> Matrix:
        """See `WeightSource.read_matrix`."""
        tensor = self._take(name)
        if tensor.shape != shape:
            implied = f"{self._files.config_name} implies {list(shape)}"
            raise self._files.error(f"{name} has the shape {list(tensor.shape)}, but {implied}")
        if isinstance(tensor, Stored):
            return tensor
        if tensor.dtype not in (*FLOAT_DTYPES, torch.float64):
            raise self._files.error(f"{name} is stored as {tensor.dtype}, which is not supported")
        return tensor.float() if tensor.dtype == torch.float64 else tensor

    def _take(self, name: str) -> Matrix:
        stored = self.stored_name(name)
        if stored is None:
            raise self._files.error(refusals.for_missing(name, self._weights))
        self.unused.discard(stored)
        return self._weights[stored]


class RandomWeights(WeightSource):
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
