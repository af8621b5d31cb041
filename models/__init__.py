"""Engines: the `ModelEngine` protocol, native architectures, loading and the paged KV cache."""

from specstep.models.engine import ModelEngine

__all__ = ["ModelEngine"]
