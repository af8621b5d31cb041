"""Speculative decoding for PyTorch: exact, in lockstep across ranks, and fast.

`__init__.pyi` lists the names. They load on first use, so that embedding the sampler does not
import transformers, and `specstep --help` does not import torch.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
