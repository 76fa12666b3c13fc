"""How servers and agents write their own logs."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click
import structlog

_LEVELS = ("debug", "info", "warning", "error")


def log_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command `log_format` and `log_level`."""
    for name, choices, default in (("level", _LEVELS, "info"), ("format", ("text", "json"), "text")):
        command = click.option(
            f"--log-{name}",
            type=click.Choice(choices),
            default=default,
            envvar=f"ORLOP_LOG_{name.upper()}",
            show_default=True,
            show_envvar=True,
        )(command)
    return command


def start_log(log_format: str, log_level: str) -> None:
    # The other formatters of tracebacks print local variables, among which there are secrets.
    as_json = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    as_text = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
    )
    processors: list[Any] = [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso")]
    structlog.configure(
        processors=processors + (as_json if log_format == "json" else [as_text]),
        wrapper_class=structlog.make_filtering_bound_logger(log_level),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_FromLibraries()], force=True)
    logging.captureWarnings(True)


class _Stderr:
    """A log that cannot be written, as on a full disk, is no reason to stop working."""

    def _write(self, line: str) -> None:
        with suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="replace"))

    debug = info = warning = error = exception = critical = _write


class _FromLibraries(logging.Handler):
    """So that what aiohttp and asyncio have to say has the same form."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if type(error).__module__ == "aiohttp.http_exceptions":
            # Anybody who can connect can cause this, and its text quotes headers, which may hold a token.
            structlog.get_logger().debug("what was sent is not HTTP", cause=type(error).__name__)
            return
        details = {"exc_info": record.exc_info} if record.exc_info else {}
        level = logging.WARNING if record.levelno < logging.ERROR else logging.ERROR
        structlog.get_logger().log(level, record.getMessage(), logger=record.name, **details)
