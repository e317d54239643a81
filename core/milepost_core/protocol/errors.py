"""The errors that the client and the service share."""

from typing import ClassVar


class RecorderError(Exception):
    """The root of the errors, which are grouped by what the caller would do next.

    RecorderError
    ├── InvalidRequest          fix the argument, field or setting (also a ValueError)
    │   └── TooLarge            past a stated limit, or the project's quota
    ├── UnsupportedRecord       fix the value at the path it names (also a TypeError)
    ├── DeserializeError        fix the template, or upgrade the client
    ├── NotFound
    │   ├── RunNotFound
    │   └── CheckpointNotFound  also a FileNotFoundError
    ├── Conflict                the request is valid, but not in the present state
    ├── AuthError               get another token
    ├── IntegrityError          stored bytes are missing or damaged
    ├── SpoolFull               free some disk, or raise MILEPOST_CACHE_BYTES
    └── ServiceUnavailable      try again later; says nothing about what is stored

    Each has a stable `code`. The service sends the same codes, some of them finer than their class.
    """

    code = "recorder_error"
    status: ClassVar[int] = 500

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code


class InvalidRequest(RecorderError, ValueError):
    """An argument, field or setting is wrong."""

    code = "invalid_request"
    status = 422


class TooLarge(InvalidRequest):
    """A request is past a stated limit, or (code `quota_exceeded`) would pass the project's quota."""

    code = "too_large"
    status = 413


class UnsupportedRecord(RecorderError, TypeError):
    """A value cannot be stored exactly."""

    code = "unsupported_record"
    status = 422


class DeserializeError(RecorderError):
    """The checkpoint cannot be rebuilt in the form that was asked for."""

    code = "deserialize_error"
    status = 422


class NotFound(RecorderError):
    """The service looked, and the thing is not there."""

    code = "not_found"
    status = 404


class RunNotFound(NotFound):
    """No such run."""

    code = "run_not_found"


class CheckpointNotFound(NotFound, FileNotFoundError):
    """No checkpoint matches. The code is `no_checkpoint_yet` when the run has none at all."""

    code = "checkpoint_not_found"


class Conflict(RecorderError):
    """The present state of the run forbids the request."""

    code = "conflict"
    status = 409


class AuthError(RecorderError):
    """The token is missing, unknown or expired, or (code `forbidden`) does not allow this."""

    code = "unauthorized"
    status = 401


class IntegrityError(RecorderError):
    """Stored bytes are missing or do not match their digest."""

    code = "integrity_error"
    status = 409


class SpoolFull(RecorderError):
    """What cannot be sent now cannot be kept on disk either."""

    code = "spool_full"


class ServiceUnavailable(RecorderError):
    """The service or the store could not be reached, or could not answer."""

    code = "service_unavailable"
    status = 503


BY_CODE: dict[str, type[RecorderError]] = {
    kind.code: kind
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, RecorderError)
}
