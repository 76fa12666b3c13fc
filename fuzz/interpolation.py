"""Fuzzes interpolation and environment files: any text gives a result or a clear error.

pip install atheris
python fuzz/interpolation.py -max_total_time=60
"""

import sys
from contextlib import suppress

import atheris

with atheris.instrument_imports(include=["orlop"]):
    from orlop.compose.dotenv import parse_env
    from orlop.compose.interpolation import interpolate
    from orlop.compose.problems import ComposeError, Report
    from orlop.model.errors import Invalid

VARIABLES = {"A": "$A}", "B": ""}
# Coverage does not see into regular expressions, so half of all bytes stand for pieces of the syntax.
PIECES = (
    "${A",
    "${B",
    "${C",
    "$A",
    "$$",
    ":-",
    ":+",
    ":?",
    "}",
    "}",
    "\nC=",
    "export ",
    '"',
    "'",
    "\\",
    " #",
)


def check(data):
    text = "".join(chr(byte) if byte < 128 else PIECES[byte % len(PIECES)] for byte in data)
    assert interpolate(text.replace("$", "$$"), VARIABLES, print) == text
    with suppress(Invalid):
        interpolate(text, VARIABLES, lambda name: None)
    with suppress(ComposeError):
        parse_env(text, ".env", {}, VARIABLES, Report())


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
