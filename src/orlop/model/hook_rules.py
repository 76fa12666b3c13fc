"""Refuses a hook that could not work."""

import re
from urllib.parse import urlsplit

import msgspec

from orlop.model.errors import Invalid
from orlop.model.hooks import MAX_HOOK_BYTES, HookSpec
from orlop.model.validation import DRIVERS, check_name

_LONGEST_TIMEOUT_S = 600
_ENTRY_POINT = re.compile(r"[\w.-]+|\w+(\.\w+)*:\w+(\.\w+)*")
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_OWN_HEADERS = ("content-length", "content-type", "idempotency-key", "transfer-encoding")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def check_hook(name: str, spec: HookSpec) -> None:
    check_name("a hook", name)
    if len(msgspec.json.encode(spec)) > MAX_HOOK_BYTES:
        raise Invalid(f"a hook, with its settings, may have up to {MAX_HOOK_BYTES >> 10} KiB")
    if sum(map(bool, (spec.command, spec.url, spec.python))) != 1:
        raise Invalid("a hook is exactly one of a command, a URL and a Python entry point")
    if not 0 < spec.timeout_s <= _LONGEST_TIMEOUT_S:
        raise Invalid(f"the time-out is {spec.timeout_s:g} s", "It must be above 0, and at most 10 minutes.")
    if abs(spec.order) > 10**9:
        raise Invalid("the order is out of range")
    if any("\0" in word for word in spec.command):
        raise Invalid("a command cannot hold a NUL character")
    if spec.python and not _ENTRY_POINT.fullmatch(spec.python):
        raise Invalid(f"{spec.python!r} is neither an entry point's name nor MODULE:FUNCTION")
    if spec.url:
        _check_url(spec.url)
    _check_headers(spec)
    for app in spec.apps:
        check_name("an app", app)
    for driver in spec.drivers:
        if driver not in DRIVERS:
            raise Invalid(f"{driver!r} is not a driver", f"Choose from {', '.join(DRIVERS)}.")


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError as error:
        raise Invalid(f"the webhook's URL is wrong: {error}") from None
    if not is_web or " " in url or _CONTROL.search(url):
        raise Invalid("the webhook's URL is wrong", "Write it like https://hooks.example.com/orlop.")
    if "@" in parts.netloc:
        raise Invalid("a URL is stored in the clear, so it may hold no password", "Send that in a header.")


def _check_headers(spec: HookSpec) -> None:
    if spec.headers and not spec.url:
        raise Invalid("only a webhook has headers")
    for name, value in spec.headers.items():
        if not _HEADER_NAME.fullmatch(name) or name.lower() in _OWN_HEADERS:
            raise Invalid(f"{name!r} is not a header that a hook can set")
        if _CONTROL.search(value):
            raise Invalid(f"the header {name} holds a line break or another control character")
