"""Packs what rank 0 sends to ranks that do not run the user's script."""

from typing import Any

from specstep.core.errors import RequestError


def pack(what: str, value: Any) -> bytes:
    """Pickles a value, with the code of any lambdas and of the script's own classes.

    Raises:
        RequestError: It cannot be pickled. The message calls the culprit `what`.
    """
    import cloudpickle

    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # An object's own `__reduce__` raises what it likes.
        raise RequestError(describe_unsendable(what, error)) from error


def describe_unsendable(what: str, error: Exception) -> str:
    """Words a failure to pickle or unpickle."""
    return (
        f"{what} cannot be sent to the other ranks ({type(error).__name__}: {error}); "
        "under mpirun or torchrun every rank makes its own"
    )
