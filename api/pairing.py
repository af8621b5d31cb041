"""Decides how a draft's tokens relate to the target's."""

from specstep.core.errors import ModelLoadError
from specstep.drafter.vocabulary import UNMAPPED, TextTranslation, Translation, Vocabulary
from specstep.models.checkpoint import Checkpoint
from specstep.models.loaded_model import UnknownTokenizerError


def find_translation(target: Checkpoint, draft: Checkpoint) -> Translation | None:
    """Compares two models' tokenizers. A model without one is taken to use the other's.

    Returns:
        `None` if every id means the same to both.

    Raises:
        ModelLoadError: The draft has no way to propose any of the target's tokens.
    """
    try:
        _ = draft.tokenizer
    except UnknownTokenizerError:
        # It was most likely changed along with the target, and a wrong guess costs only time.
        draft.tokenizer = None
    pair = (target, draft)
    lacks_tokenizer = any(model.tokenizer is None for model in pair)
    if lacks_tokenizer or target.tokenizer.get_vocab() == draft.tokenizer.get_vocab():
        sizes = (target.vocab_size, draft.vocab_size)
        return None if sizes[0] == sizes[1] else Translation(*sizes)

    ours, theirs = (Vocabulary(m.tokenizer, m.vocab_size, m.eos_token_ids) for m in pair)
    translation = TextTranslation(ours, theirs)
    if set(translation.to_target) <= {UNMAPPED, *ours.special, *ours.eos_ids}:
        raise ModelLoadError(
            f"the draft {draft.name!r} cannot be paired with {target.name!r}: "
            "their tokenizers have no text in common"
        )
    return translation
