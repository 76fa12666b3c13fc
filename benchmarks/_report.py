"""What benchmarks share: their options, their data, and figures held against targets."""

import argparse
import os
import sys
from pathlib import Path


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    return parser


def data_folder() -> Path:
    """Other people's public data, which a clone does not include."""
    return Path(os.environ.get("ORLOP_DATA", Path(__file__).parents[2] / "shared"))


class Report:
    """Prints figures as they come, and remembers which missed their targets."""

    def __init__(self) -> None:
        self._missed: list[str] = []
        self._section = ""

    def section(self, title: str) -> None:
        print(f"\n{title}" if self._section else title, flush=True)
        self._section = title

    def figure(
        self,
        name: str,
        value: float,
        unit: str,
        at_least: float | None = None,
        digits: int = 0,
        at_most: float | None = None,
    ) -> None:
        line = f"  {name:44}{value:>12,.{digits}f} {unit}"
        if (target := at_most if at_least is None else at_least) is not None:
            is_met = value <= target if at_least is None else value >= target
            line += f"  (target {target:,.{digits}f}: {'met' if is_met else 'MISSED'})"
            if not is_met:
                self._missed.append(f"{self._section}: {name}")
        print(line, flush=True)

    def skip(self, what: str, why: str) -> None:
        print(f"skipped {what}: {why}", flush=True)

    def finish(self, check: bool) -> None:
        if check and self._missed:
            sys.exit("missed: " + "; ".join(self._missed))
