"""The header of a GGUF model: its settings, and where each tensor lies in its files."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType
from torch import Tensor

from specstep.models.files import ModelFiles, one_line
from specstep.models.gguf.names import parts_of

_LENGTH = struct.Struct("<Q")
_MAX_DIMENSIONS = 4
_MAX_NAME_BYTES = 2**16 - 1
# The fewest bytes that describe a setting, and a tensor.
_SETTING_BYTES, _TENSOR_BYTES = 13, 32


@dataclass(frozen=True)
class Place:
    """Where a tensor's bytes are, and what they mean.

    Attributes:
        kind: The name of its type, such as `Q4_K`.
        shape: In PyTorch's order.
    """

    path: Path
    start: int
    nbytes: int
    kind: str
    shape: tuple[int, ...]

    def map(self) -> Tensor:
        """Returns the bytes in a mapping of their own, so that they leave memory with it."""
        return torch.from_numpy(np.memmap(self.path, np.uint8, "c", self.start, self.nbytes))


class Header:
    """What the files of one model say of themselves. No tensor is read.

    Attributes:
        settings: The first part's keys and values.
        places: The tensors of all parts, by llama.cpp's names.

    Raises:
        ModelLoadError: A part is missing, truncated or damaged, or has a type that is unknown.
    """

    def __init__(self, files: ModelFiles) -> None:
        assert files.gguf is not None
        self.settings: dict[str, Any] = {}
        self.places: dict[str, Place] = {}
        names = parts_of(files.gguf)
        for number, name in enumerate(names):
            if (path := files.find(name)) is None:
                raise files.error(f"the GGUF file {name} is missing")
            try:
                self._add(path, number, len(names))
            except (OSError, ValueError, KeyError) as error:
                reason = one_line(error)
                raise files.error(f"{path.name} cannot be read as GGUF: {reason}") from error
        if (count := self.settings.get("split.tensors.count")) not in (None, len(self.places)):
            raise files.error(f"its parts hold {len(self.places)} tensors, not {count!r}")

    def _add(self, path: Path, number: int, count: int) -> None:
        reader = _Reader(path)
        settings = {key: _contents(field) for key, field in reader.fields.items()}
        stated = settings.get("split.no", 0), settings.get("split.count") or 1
        if stated != (number, count):
            raise ValueError(
                f"its split.no and split.count are {stated}, but its name implies "
                f"{(number, count)}; parts are named like model-00001-of-00003.gguf"
            )
        self.settings = self.settings or settings
        for tensor in reader.tensors:
            if tensor.name in self.places:
                raise ValueError(f"an earlier part has the tensor {tensor.name} too")
            kind, shape = tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1])
            self.places[tensor.name] = Place(path, tensor.data_offset, tensor.n_bytes, kind, shape)


def _contents(field: gguf.ReaderField) -> Any:
    if field.types == [GGUFValueType.STRING]:  # A description need not be sound UTF-8.
        return field.parts[-1].tobytes().decode(errors="replace")
    return field.contents()


class _Reader(gguf.GGUFReader):
    """llama.cpp's reader, which trusts every count, and makes an array for each of a list's items.

    This one checks counts against the file's size, and reads a vocabulary in one go.
    """

    _subject = "the header"

    def _check(self, what: str, end: int) -> None:
        if end > len(self.data):
            raise ValueError(
                f"it is truncated, or overstates {what}: that needs {end} bytes, "
                f"and the file has {len(self.data)}"
            )

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        size = np.dtype(dtype).itemsize * int(count)
        self._check(f"the size of {self._subject}", offset + size)
        return np.asarray(super()._get(offset, dtype, count, override_order))

    def _get_name(self, offset: int) -> str:
        self._subject = "a name"
        length, text = self._get_str(offset)
        if not 0 < length[0] <= _MAX_NAME_BYTES:
            raise ValueError(f"it overstates a count, or has a name of {length[0]} bytes")
        return text.tobytes().decode(errors="replace")[:80]

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it is big-endian; convert it with gguf-convert-endian")
        self._check(f"its number of settings, {count}", offs + int(count) * _SETTING_BYTES)
        for _ in range(count):
            self._subject = self._get_name(offs)
            offs = super()._build_fields(offs, 1)
        return offs

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == GGUFValueType.ARRAY:
            raise ValueError(f"{self._subject} is a list of lists")
        if kind == GGUFValueType.STRING:
            items, end = self._get_strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _get_strings(self, offset: int, count: int) -> tuple[Any, int]:
        what, data, strings = f"the size of {self._subject}", self.data.data, []
        self._check(what, offset + count * _LENGTH.size)
        for left in reversed(range(count)):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            self._check(what, offset + left * _LENGTH.size)
            strings.append(str(data[start:offset], "utf-8", "backslashreplace"))
        return np.array(strings, dtype=object), offset

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        self._check(f"its number of tensors, {count}", offs + int(count) * _TENSOR_BYTES)
        return super()._build_tensor_info(offs, count)

    def _get_tensor_info_field(self, orig_offs: int) -> gguf.ReaderField:
        self._subject = f"the tensor {self._get_name(orig_offs)}"
        field = super()._get_tensor_info_field(orig_offs)
        sizes, (code,) = field.parts[3], field.parts[4].tolist()
        if not (0 < len(sizes) <= _MAX_DIMENSIONS and sizes.all()):
            raise ValueError(f"{self._subject} has the sizes {sizes[:8].tolist()}")
        if code not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{self._subject} has the unknown type {code}")
        return field

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            sizes, (code,), (offset,) = (part.tolist() for part in field.parts[3:])
            kind, name = GGMLQuantizationType(code), f"the tensor {field.name}"
            weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
            start = int(start_offs) + offset
            self._check(f"the size of {name}", start + math.prod(sizes) // weights * nbytes)
            if sizes[0] % weights:
                raise ValueError(f"the rows of {name} are not whole blocks of {kind.name}")
            if start % 4:
                raise ValueError(f"{name} is not aligned")
        super()._build_tensors(int(start_offs), fields)
