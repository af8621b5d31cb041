"""Models and tokenizers that the user has loaded already."""

import contextlib
import hashlib
import os
from functools import cached_property
from typing import Any

from torch import nn

from specstep.core.errors import ModelLoadError
from specstep.core.validation import bad_value
from specstep.models.checkpoint import Checkpoint
from specstep.models.files import ModelFiles
from specstep.models.weights import digest_tensor


class _NoFiles(ModelFiles):
    """Gives errors a name, for a model that is only in memory."""

    def __init__(self, name: str) -> None:
        self.name = name


class LoadedModel(Checkpoint):
    """A transformers model object, seen as a checkpoint. The object is only read.

    Attributes:
        model: The object, without the wrappers of `torch.compile` and PEFT.
    """

    def __init__(self, model: Any, *, trust_remote_code: bool = False) -> None:
        model = getattr(model, "_orig_mod", model)
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.name = getattr(self.model, "name_or_path", "") or type(self.model).__name__
        self.files = _NoFiles(self.name)
        self.trust_remote_code = trust_remote_code
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise self.files.error("its PEFT adapter adds virtual tokens, which cannot be kept")
        if not hasattr(self.model, "get_output_embeddings"):
            raise self.files.error("it is not a transformers model; wrap it in a ModelEngine")
        if self.model.get_output_embeddings() is None:
            raise self.files.error("it has no output layer; load it with AutoModelForCausalLM")
        self.config = self.model.config.to_dict()

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The values that the object's generation config sets."""
        config = getattr(self.model, "generation_config", None)
        return config.to_diff_dict() if config else {}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of samples of every tensor."""
        digests = {name: digest_tensor(value) for name, value in self.model.state_dict().items()}
        return hashlib.sha256(repr((digests, self.vocab_size)).encode()).hexdigest()[:32]

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer of the folder or hub model that the object came from, if there is one."""
        with contextlib.suppress(ModelLoadError):
            if name := self.model.name_or_path:
                return Checkpoint.open(name, trust_remote_code=self.trust_remote_code).tokenizer
        return None


def open_model(
    model: Any,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Checkpoint:
    """Opens a hub name, a folder or a model object.

    Args:
        model: Any of those.
        tokenizer: Replaces the model's own: a tokenizer, or the name or folder of another model.
        revision: The branch, tag or commit of a hub model.
        trust_remote_code: Whether code that comes with the model may run.
    """
    checkpoint: Checkpoint
    if not isinstance(model, nn.Module):
        checkpoint = Checkpoint.open(model, revision=revision, trust_remote_code=trust_remote_code)
    elif revision is None:
        checkpoint = LoadedModel(model, trust_remote_code=trust_remote_code)
    else:
        raise bad_value("the revision of a model object", revision, "None")
    if isinstance(tokenizer, str | os.PathLike):
        owner = Checkpoint.open(tokenizer, trust_remote_code=trust_remote_code)
        if (tokenizer := owner.tokenizer) is None:
            raise owner.files.error("it has no tokenizer")
    if tokenizer is not None:
        checkpoint.tokenizer = tokenizer
    return checkpoint
