"""Any text is a constraint or is refused as Invalid, and a constraint has a verdict on any value.

pip install atheris && python fuzz/constraints.py -max_total_time=60
"""

import sys

import atheris

with atheris.instrument_imports(include=["orlop"]):
    from orlop.model.constraints import ATTRIBUTES, parse_constraint
    from orlop.model.errors import Invalid

# Random bytes would hardly ever get past the attribute.
STARTS = ("", "!", "node.labels.", "engine.labels.k", *ATTRIBUTES)
OPERATORS = ("", "==", " != ", " in (", " not in (", "<", " >= ")


def check(data: bytes) -> None:
    source = atheris.FuzzedDataProvider(data)
    start = source.PickValueInList(list(STARTS)) + source.PickValueInList(list(OPERATORS))
    rest, _, value = source.ConsumeUnicode(len(data)).partition("\n")
    try:
        constraint = parse_constraint(start + rest)
    except Invalid:
        return
    assert parse_constraint(str(constraint)) == constraint
    assert isinstance(constraint.matches(value), bool)
    assert constraint.matches(None) == constraint.negated


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
