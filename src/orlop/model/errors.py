"""Every failure that Orlop reports on purpose, grouped by what a caller would catch.

    OrlopError
        Invalid          the input is wrong, and repeating it will not help
        Unauthorized     no token, or one that is unknown or expired
        Forbidden        a good token that may not do this
        NotFound
        Conflict         the input is fine, but the cluster's state is against it
        Unavailable      something cannot be reached or written just now
            Overloaded   this caller has too much in hand, and nothing was done
            NoLeader     the lead is changing hands; a write may or may not have been stored
            NoQuorum     this server cannot reach ZooKeeper, and nothing was done
        NoRoom           no node can take the task
        CouldNotStart    a node took the task and could not start it
        TimedOut

An error states its cause; its hint says what to try.
"""

from typing import ClassVar


class OrlopError(Exception):
    code: ClassVar[str] = "failed"
    http_status: ClassVar[int] = 500

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}. {self.hint}" if self.hint else self.message


class Invalid(OrlopError, ValueError):
    code = "invalid"
    http_status = 400


class Unauthorized(OrlopError):
    code = "unauthorized"
    http_status = 401


class Forbidden(OrlopError):
    code = "forbidden"
    http_status = 403


class NotFound(OrlopError):
    code = "not_found"
    http_status = 404


class Conflict(OrlopError):
    code = "conflict"
    http_status = 409


class Unavailable(OrlopError):
    code = "unavailable"
    http_status = 503


class Overloaded(Unavailable):
    code = "overloaded"
    http_status = 429


class NoLeader(Unavailable):
    code = "no_leader"


class NoQuorum(Unavailable):
    code = "no_quorum"


class NoRoom(OrlopError):
    code = "no_room"
    http_status = 409


class CouldNotStart(OrlopError):
    code = "could_not_start"
    http_status = 422


class TimedOut(OrlopError):
    code = "timed_out"
    http_status = 408


_PASSING: list[type[OrlopError]] = [Overloaded, NoLeader, NoQuorum]
_BY_CODE = {kind.code: kind for kind in OrlopError.__subclasses__() + _PASSING}


def error_from_code(code: str, message: str, hint: str = "") -> OrlopError:
    """Rebuilds an error that crossed the wire."""
    return _BY_CODE.get(code, OrlopError)(message, hint)
