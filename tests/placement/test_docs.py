import doctest
import re
from pathlib import Path

import orlop.placement

MANUAL = Path(__file__).parents[2] / "docs" / "placement-library.md"


def test_the_manual_shows_what_its_example_prints(capsys):
    program, output = re.findall(r"```\w+\n(.*?)```", MANUAL.read_text(), re.S)
    exec(program, {})
    assert capsys.readouterr().out == output


def test_the_example_in_the_docstring_holds():
    assert doctest.testmod(orlop.placement) == (0, 2)
