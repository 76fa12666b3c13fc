import doctest
import re
from pathlib import Path

import orlop.placement

MANUAL = Path(__file__).parents[2] / "docs" / "placement-library.md"


def test_the_manual_shows_what_its_example_prints(capsys):
    examples = re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", MANUAL.read_text(), re.S)
    assert len(examples) == 2
    for program, output in examples:
        exec(program, {})
        assert capsys.readouterr().out == output


def test_the_example_in_the_docstring_holds():
    assert doctest.testmod(orlop.placement) == (0, 2)
