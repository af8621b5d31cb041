"""A GGUF file, seen as a checkpoint."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor

from specstep.models.checkpoint import Checkpoint
from specstep.models.files import ModelFiles, one_line
from specstep.models.gguf.config import read_config, read_sampling
from specstep.models.gguf.header import Header, Place
from specstep.models.gguf.tensors import GgufWeights
from specstep.models.gguf.vocabulary import Vocabulary
from specstep.models.weights import LazyWeights
from specstep.ops.formats import Matrix


class GgufCheckpoint(Checkpoint):
    """The config, the tokenizer and the stop tokens all come from the file's header."""

    def __init__(self, files: ModelFiles) -> None:
        self.name, self.files, self.trust_remote_code = files.name, files, False
        self._header = Header(files)
        with _naming(files):
            self.config = read_config(self._header)
            self._weights = GgufWeights(self._header.places, self.config)
        self.stored_format = self._weights.stored_format

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The stop tokens, and the sampling values that the file recommends."""
        with _naming(self.files):
            stops = Vocabulary(self._header.settings).stop_ids()
        return read_sampling(self._header.settings) | {"eos_token_id": stops}

    @cached_property
    def tokenizer(self) -> Any:
        """See `Checkpoint.tokenizer`."""
        return gguf_tokenizer(self.files, self._header)

    @cached_property
    def file_tensors(self) -> Mapping[str, Tensor]:
        """The bytes of each tensor, by llama.cpp's names."""
        return _Bytes(self._header.places)

    @cached_property
    def base_weights(self) -> Mapping[str, Matrix]:
        """See `Checkpoint.base_weights`."""
        if kinds := ", ".join(self._weights.widened):
            logging.getLogger("specstep").warning(
                "%r has tensors in %s, for which there are no kernels; they are held as float16, "
                "in several times the memory. Q4_K_M, Q5_K_M, Q6_K and Q8_0 files keep their size",
                self.name,
                kinds,
            )
        return self._weights


def gguf_tokenizer(files: ModelFiles, header: Header) -> Any:
    """Returns a file's tokenizer, or `None` if it has none."""
    try:
        return Vocabulary(header.settings).tokenizer()
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        reason = f"its tokenizer cannot be built: {one_line(error)}"
        raise files.error(f"{reason}; name the original model as tokenizer=") from error


class _Bytes(LazyWeights):
    def __init__(self, places: Mapping[str, Place]) -> None:
        super().__init__(places)
        self._places = places

    def __getitem__(self, name: str) -> Tensor:
        return self._places[name].map()


@contextmanager
def _naming(files: ModelFiles) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise files.error(str(error)) from error
