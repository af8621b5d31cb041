"""Models and tokenizers that the user has loaded already."""

import os
from functools import cached_property
from typing import Any

import torch
from torch import nn

from specstep.core.errors import ModelLoadError
from specstep.core.validation import bad_value
from specstep.models import refusals
from specstep.models.adapter import Adapter
from specstep.models.changes import Changes
from specstep.models.checkpoint import Checkpoint
from specstep.models.files import CONFIG, ModelFiles
from specstep.models.heads.stored import StoredHead
from specstep.models.tokenizer import count_ids, load_tokenizer
from specstep.models.weights import digest_weights
from specstep.ranks.communicator import Communicator


class UnknownTokenizerError(ModelLoadError):
    """The tokenizer that is stored where a model object came from may not be the object's own."""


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
        if reason := refusals.for_config(self.config):
            raise self.files.error(reason)
        if refusals.quantisation_settings(self.config):
            raise self.files.error(refusals.quantised_object("see its config"))

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The values that the object's generation config sets."""
        config = getattr(self.model, "generation_config", None)
        return config.to_diff_dict() if config else {}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every tensor."""
        return digest_weights(self.model.state_dict(), [self.vocab_size, self.changes.describe()])

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer of the folder or hub model that the object came from, if there is one.

        Raises:
            UnknownTokenizerError: The object's vocabulary has changed, or its revision is unknown.
        """
        origins = self._origins()
        trust = self.trust_remote_code
        first, *others = [load_tokenizer(o, trust_remote_code=trust) for o in origins] or [None]
        if any(_essence(other) != _essence(first) for other in others):
            raise self._ask_for_tokenizer("it may come from revisions whose tokenizers differ")
        if first is None:
            return None
        size, config = count_ids(first), origins[0].read_json(CONFIG) or {}
        stored_rows = (config.get("text_config") or config).get("vocab_size", self.vocab_rows)
        if self.vocab_rows not in (size, stored_rows):
            raise self._ask_for_tokenizer(
                f"it was resized to {self.vocab_rows} tokens, and the stored tokenizer has {size}"
            )
        # A token can also be added in the padding rows, without a resize.
        for token in self._token_ids(self.generation_config.get("eos_token_id")):
            if size <= token < self.vocab_rows:
                raise self._ask_for_tokenizer(f"the stored tokenizer lacks its EOS token {token}")
        return first

    def _origins(self) -> list[ModelFiles]:
        """Finds the files that the object may have been loaded from. It can outlive them."""
        name = self.model.name_or_path
        commits = [getattr(self.model.config, "_commit_hash", None)]
        if os.path.isdir(name):
            commits = [None]
        elif commits == [None] and name:
            from specstep.models.hub import cached_snapshots

            # Not every version of transformers notes the commit, but loading has cached it.
            weights = cached_snapshots(name).glob("*/*model*")
            found = {
                path.parent.name for path in weights if path.suffix in (".safetensors", ".bin")
            }
            commits = [*sorted(found)] or commits
        try:
            return [ModelFiles(name, commit) for commit in commits] if name else []
        except ModelLoadError:
            return []

    def _ask_for_tokenizer(self, reason: str) -> UnknownTokenizerError:
        return UnknownTokenizerError(
            *self.files.error(f"{reason}; pass its own as tokenizer=").args
        )


def _essence(tokenizer: Any) -> Any:
    return tokenizer and (tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.eos_token_id)


def open_model(
    model: Any,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    communicator: Communicator | None = None,
    may_be_head: bool = False,
    adapter: str | os.PathLike[str] | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Opens a hub name, a folder, a GGUF file or a model object.

    Args:
        model: Any of those.
        tokenizer: Replaces the model's own: a tokenizer, or the name or folder of another model.
        revision: The branch, tag or commit of a hub model.
        trust_remote_code: Whether code that comes with the model may run.
        communicator: Ranks that all make this call, and are to take rank 0's commit.
        may_be_head: Lets it return a `StoredHead` instead of a `Checkpoint`.
        adapter: The folder or hub name of a LoRA to merge into the weights.
        dtype: The type to convert the weights to.
    """
    files = None if isinstance(model, nn.Module) else ModelFiles(model, revision)
    if communicator:
        # A branch can move between two ranks' questions, and their hosts' caches can differ.
        commit = files and files.commit
        name, asked, agreed = communicator.broadcast((files and files.name, revision, commit))
        if commit and agreed and commit != agreed and (name, asked) == (model, revision):
            files = ModelFiles(model, agreed)
    if files and may_be_head and (head := StoredHead.find(files)):
        if adapter is not None or dtype is not None:
            raise ValueError("adapter and dtype apply to a whole model, not to a draft head")
        return head
    lora = None if adapter is None else Adapter(adapter)
    checkpoint: Checkpoint
    if files:
        is_own = lora is not None and lora.folder.resolve() == files.folder.resolve()
        checkpoint = Checkpoint.of(
            files, trust_remote_code=trust_remote_code, is_own_adapter=is_own
        )
    elif revision is None:
        checkpoint = LoadedModel(model, trust_remote_code=trust_remote_code)
    else:
        raise bad_value("the revision of a model object", revision, "None")
    checkpoint.changes = Changes(lora, dtype)
    if isinstance(tokenizer, str | os.PathLike):
        owner = files if files and tokenizer == model else ModelFiles(tokenizer)
        if (tokenizer := load_tokenizer(owner, trust_remote_code=trust_remote_code)) is None:
            raise owner.error("it has no tokenizer")
    if tokenizer is not None:
        checkpoint.tokenizer = tokenizer
    return checkpoint
