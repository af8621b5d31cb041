"""The errors that specstep raises. Each message is one line that names the cause."""


class SpecstepError(RuntimeError):
    """The base of specstep's own errors."""


class ModelLoadError(SpecstepError):
    """A model cannot be found, read or run, or cannot be paired with the other."""


class RequestError(SpecstepError, ValueError):
    """A prompt or its options do not suit the model. Other requests are not affected."""


class RankError(SpecstepError):
    """The ranks cannot start, disagree, or have lost one of their number."""
