"""A program that calls a Python hook once, with the JSON on its input. It imports nothing else of Orlop's."""

import json
import sys
import traceback
from collections.abc import Callable, Coroutine
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

GROUP = "orlop.hooks"


def load(name: str) -> Callable[[Any], Any]:
    if ":" in name:
        function = resolve_name(name)
    elif found := entry_points(group=GROUP, name=name):
        function = next(iter(found)).load()
    else:
        known = ", ".join(sorted(entry_points(group=GROUP).names)) or "none"
        sys.exit(f"the group {GROUP} has no entry point {name}; it has {known}")
    if not callable(function):
        sys.exit(f"{name} is not a function")
    return function  # type: ignore[no-any-return]


def main(name: str, *flags: str) -> None:
    try:
        function = load(name)
        if "--check" not in flags and isinstance(result := function(json.load(sys.stdin)), Coroutine):
            import asyncio

            asyncio.run(result)
    except Exception as error:
        sys.stdout.flush()
        traceback.print_tb(error.__traceback__)
        # The last line is what `why` shows.
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))


if __name__ == "__main__":
    main(*sys.argv[1:])
