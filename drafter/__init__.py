"""The ways to draft."""

from specstep.drafter.base import Drafter
from specstep.drafter.model_drafter import ModelDrafter
from specstep.drafter.ngram_drafter import NGramDrafter

__all__ = ["Drafter", "ModelDrafter", "NGramDrafter"]
