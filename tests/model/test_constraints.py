from decimal import Decimal
from random import Random

import pytest

from orlop.model.constraints import ATTRIBUTES, parse_constraint
from orlop.model.errors import Invalid


@pytest.mark.parametrize(
    ("text", "passing", "failing"),
    [
        ("node.role==manager", ["manager", "MANAGER"], ["worker", "", None]),
        ("node.labels.disk != ssd", ["hdd", "", None], ["ssd", "SSD"]),
        ("  node.labels.os ==  Ubuntu 24.04 (LTS) ", ["ubuntu 24.04 (lts)"], ["ubuntu"]),
        ("node.labels.x == a*", ["a*"], ["ab"]),
        ("node.platform.arch == x86_64", ["amd64", "x86_64"], ["arm64"]),
        ("node.platform.arch in (arm64)", ["aarch64", "ARM64"], ["amd64"]),
        ("node.labels.arch == x86_64", ["x86_64"], ["amd64"]),
        ("node.labels.model in (T4, A10)", ["T4", "a10"], ["A100", "T4, A10", None]),
        ("node.labels.model NOT  IN(T4,A10)", ["V100", None], ["t4"]),
        ("node.labels.ssd", ["", "false"], [None]),
        ("! node.labels.ssd", [None], [""]),
        ("node.labels.plugin", ["x"], [None]),
        ("node.labels.cores >= 8", ["8", "8.0", "10", "1e3"], ["7.999", "many", "nan", "inf", "", None]),
        ("node.labels.offset<-0.5", ["-1"], ["-0.5", "0"]),
        ("node.labels.serial > 9007199254740992", ["9007199254740993"], ["9007199254740992"]),
        ("node.ip == 10.0.0.0/24", ["10.0.0.7"], ["10.0.1.7", "::1", "nonsense", None]),
        ("node.ip != 2001:db8::2", ["10.0.0.7", None], ["2001:DB8:0::2"]),
    ],
)
def test_what_passes(text, passing, failing):
    constraint = parse_constraint(text)
    assert [value for value in passing + failing if constraint.matches(value)] == passing


def test_attributes_ignore_case_and_label_keys_do_not():
    assert parse_constraint("Node.HostName == a").attribute == "node.hostname"
    assert parse_constraint("NODE.LABELS.example.com/Tier == a").attribute == "node.labels.example.com/Tier"
    assert parse_constraint("Engine.Labels.OS == a").attribute == "engine.labels.OS"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "does not start with an attribute"),
        ("== a", "does not start with an attribute"),
        ("zone == a", "unknown attribute 'zone'"),
        ("node.label.zone == a", "unknown attribute"),
        ("node.labels. == a", "unknown attribute"),
        ("node.role = manager", "has no operator"),
        ("node.role manager", "has no operator"),
        ("node.role ==", "lacks a value"),
        ("node.role === manager", "has '=' in its value"),
        ("node.role == a && node.id == b", "has '&' in its value"),
        ("node.role == 'manager'", "in its value"),
        ("!node.role == manager", "both ! and an operator"),
        ("node.labels.x in a, b", "in parentheses"),
        ("node.labels.x in (a, b", "in parentheses"),
        ("node.labels.x in (a) or (b)", "in parentheses"),
        ("node.labels.x in ()", "lacks a value"),
        ("node.labels.x in (a,,b)", "lacks a value"),
        ("node.labels.x > big", "not a number"),
        ("node.labels.x > nan", "not a number"),
        ("node.ip == 10.0.0", "neither an address nor a network"),
        (5, "is not text"),
    ],
)
def test_a_malformed_constraint_is_refused_by_name(text, problem):
    with pytest.raises(Invalid) as refusal:
        parse_constraint(text)
    assert repr(text) in refusal.value.message
    assert problem in refusal.value.message


def test_a_huge_constraint_is_refused_without_being_repeated():
    with pytest.raises(Invalid, match="is longer than") as refusal:
        parse_constraint("node.id == " + "a" * 10**6)
    assert len(str(refusal.value)) < 200


@pytest.mark.parametrize("seed", range(5))
def test_lists_mean_any_of_and_negations_mean_the_opposite(seed):
    random = Random(seed)
    words = ["a", "A", "b", "a b", "1", "1.0", "x-y_z", "é", "É"]
    for _ in range(200):
        listed, value = random.sample(words, random.randint(1, 4)), random.choice([*words, None])
        gap = random.choice(["", " ", "\t "])
        items = f"({gap}{f'{gap},{gap}'.join(listed)}{gap})"
        expected = value is not None and value.lower() in [word.lower() for word in listed]
        equal = [parse_constraint(f"node.labels.k{gap}=={gap}{word}").matches(value) for word in listed]
        unequal = [parse_constraint(f"node.labels.k{gap}!={gap}{word}").matches(value) for word in listed]
        assert parse_constraint(f"node.labels.k in{gap}{items}").matches(value) == any(equal) == expected
        assert (
            parse_constraint(f"node.labels.k not in{gap}{items}").matches(value) == all(unequal) != expected
        )


@pytest.mark.parametrize("seed", range(5))
def test_comparisons_follow_the_numbers_and_not_their_text(seed):
    random = Random(seed)
    for _ in range(200):
        value, bound = (Decimal(random.randint(-20, 20)).scaleb(random.randint(-1, 1)) for _ in range(2))
        results = [parse_constraint(f"node.labels.k {op} {bound}").matches(str(value)) for op in "<>"]
        results += [parse_constraint(f"node.labels.k {op}= {bound}").matches(str(value)) for op in "<>"]
        assert results == [value < bound, value > bound, value <= bound, value >= bound]


@pytest.mark.parametrize("seed", range(5))
def test_any_jumble_is_refused_or_reads_back_the_same(seed):
    random, parsed = Random(seed), 0
    pieces = [*"=!<>(),. \n\0é1", "==", "!=", " in (", " not in ", "a", "e9", "node.labels."]
    for _ in range(2000):
        text = random.choice([*ATTRIBUTES, "node.labels.k", "!node.id", ""])
        text += "".join(random.choices(pieces, k=random.randrange(6)))
        try:
            constraint = parse_constraint(text)
        except Invalid:
            continue
        parsed += 1
        assert parse_constraint(str(constraint)) == constraint
        assert constraint.matches(None) == constraint.negated
    assert parsed > 100
