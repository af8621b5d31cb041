"""A GGUF file, seen as a checkpoint."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from specstep.models.checkpoint import Checkpoint
from specstep.models.files import ModelFiles, one_line
from specstep.models.gguf.config import read_config, read_file_type, read_sampling
from specstep.models.gguf.header import Header, Place
from specstep.models.gguf.tensors import GgufWeights
from specstep.models.gguf.vocabulary import Vocabulary
from specstep.models.weights import LazyWeights
from specstep.ops.formats import Matrix


class GgufCheckpoint(Checkpoint):
    """The config, the tokenizer and the stop tokens all come from the file's header."""

    def __init__(self, files: ModelFiles) -> None:
        self.name, self.files, self.trust_remote_code = files.name, files, False
        header = Header(files)
        self._settings, self._places = header.settings, header.places
        try:
            self.config = read_config(header)
            self._weights = GgufWeights(header.places, self.config)
            stops = Vocabulary(header.settings).stop_ids()
        except ValueError as error:
            raise files.error(str(error)) from error
        self.generation_config = read_sampling(header.settings) | {"eos_token_id": stops}
        if kind := self._weights.commonest:
            self.stored_format = f"GGUF {read_file_type(header.settings) or kind}"

    @cached_property
    def tokenizer(self) -> Any:
        """See `Checkpoint.tokenizer`."""
        tokenizer = gguf_tokenizer(self.files, self._settings)
        self._settings = {}  # Its lists of tokens and merges take tens of megabytes.
        return tokenizer

    @cached_property
    def file_tensors(self) -> Mapping[str, Tensor]:
        """The bytes of each tensor, by llama.cpp's names."""
        return _Bytes(self._places)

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


def gguf_tokenizer(files: ModelFiles, settings: Mapping[str, Any]) -> Any:
    """Returns a file's tokenizer, or `None` if it has none."""
    try:
        return Vocabulary(settings).tokenizer()
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        reason = f"its tokenizer cannot be built: {one_line(error)}"
        raise files.error(f"{reason}; name the original model as tokenizer=") from error


class _Bytes(LazyWeights):
    def __init__(self, places: Mapping[str, Place]) -> None:
        super().__init__(places)
        self._places = places

    def __getitem__(self, name: str) -> Tensor:
        return self._places[name].map()
