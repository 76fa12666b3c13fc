"""What becomes of a failure that nobody foresaw, such as an odd answer from an engine or the kernel.

An agent that ends leaves all its tasks untended, and would meet the same answer when it came back. So its
standing work logs such a failure and goes on to its next round.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from orlop.model.errors import OrlopError

_QUIET_S = 600.0  # What fails once tends to fail in every round.

_logged_at: dict[str, float] = {}

log = structlog.get_logger()


def cause_of(error: Exception) -> str:
    """In words for a status. For a bug, the traceback goes to the log."""
    if isinstance(error, OrlopError | OSError):
        return str(error) or "it does not answer"
    cause = f"the agent met a bug ({type(error).__name__}: {error})"
    if _is_news(cause):
        log.error("a bug was met; please report it", exc_info=error)
    return cause


@contextmanager
def surviving(event: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = cause_of(error)
        if _is_news(f"{event}: {cause}"):
            log.warning(event, cause=cause)


def _is_news(text: str) -> bool:
    now = time.monotonic()
    for old in [key for key, at in _logged_at.items() if at < now - _QUIET_S]:
        del _logged_at[old]
    is_news = text not in _logged_at
    _logged_at.setdefault(text, now)
    return is_news
