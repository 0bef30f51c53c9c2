"""The exceptions that stand for the C library's statuses."""
import builtins


class Error(RuntimeError):
    """A failure, with lmngr's own message. `status` is the C constant's name, such as "LMNGR_ERR_LIMIT"."""

    status = ""


class ArgumentError(Error, ValueError):
    """An argument or an option's value is wrong. Nothing has changed."""


class StateError(Error):
    """The call is not allowed in the object's present state."""


class ExhaustedError(Error):
    """There is no room now; there may be once something is given back."""


class TimeoutError(Error, builtins.TimeoutError):
    """The time allowed has passed."""


class PeerError(Error):
    """Another process died, failed or cannot be reached."""


class AbortedError(Error):
    """The team was aborted on this rank, or the transfer was cancelled."""


_CLASSES: dict[str, type[Error]] = {
    "LMNGR_ERR_ARG": ArgumentError,
    "LMNGR_ERR_STATE": StateError,
    "LMNGR_ERR_EXHAUSTED": ExhaustedError,
    "LMNGR_ERR_TIMEOUT": TimeoutError,
    "LMNGR_ERR_PEER": PeerError,
    "LMNGR_ERR_ABORTED": AbortedError,
}

for _status, _class in _CLASSES.items():
    _class.status = _status


def for_status(status: str, message: str) -> Error:
    error = _CLASSES.get(status, Error)(message)
    error.status = status
    return error
