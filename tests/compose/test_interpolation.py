import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orlop.compose.dotenv import parse_env
from orlop.compose.interpolation import interpolate
from orlop.compose.problems import ComposeError, Report
from orlop.model.errors import Invalid
from tests.compose.support import load, one_service, problems

VARIABLES = {"SET": "value", "EMPTY": ""}
SEEDED = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def expanded(text):
    return interpolate(text, VARIABLES, lambda name: None)


@pytest.mark.parametrize(
    ("operator", "if_set", "if_empty", "if_unset"),
    [(":-", "value", "w", "w"), ("-", "value", "", "w"), (":+", "w", "", ""), ("+", "w", "w", "")],
)
def test_operators(operator, if_set, if_empty, if_unset):
    assert [expanded(f"${{{name}{operator}w}}") for name in ("SET", "EMPTY", "UNSET")] == [
        if_set,
        if_empty,
        if_unset,
    ]


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("$SET/${SET}s", "value/values"),
        ("$$SET $1 $ 5$", "$SET $1 $ 5$"),
        ("${UNSET:-${EMPTY:-$SET}}", "value"),
        ("${SET:-${UNSET:?never asked}}", "value"),
        ('${UNSET:-{"a": {"b": 1}}}!', '{"a": {"b": 1}}!'),
        ("${EMPTY?}", ""),
    ],
)
def test_forms(text, result):
    assert expanded(text) == result


@pytest.mark.parametrize("text", ["${", "${}", "${1}", "${SET", "${SET:}", "${SET/a/b}", "${SET:-a\n}"])
def test_malformed(text):
    with pytest.raises(Invalid, match="starts no valid variable"):
        expanded(text)


def test_a_required_variable_gives_its_message():
    assert problems(load, one_service("user: ${WHO:?ask Sam}"), environ={"WHO": ""}) == [
        "compose.yaml:4: services.web.user: the required variable WHO has no value: ask Sam. "
        "Set it in the shell or in .env."
    ]


def test_only_a_variable_that_is_read_is_warned_about():
    [warning] = load(one_service("user: ${HOME:-$SKIPPED}$WHO${OTHER:-}")).warnings
    assert str(warning).startswith("compose.yaml:4: services.web.user: the variable WHO is not set")


def _operation(name, operator, word):
    """A template with its value, worked out without parsing it."""
    value = VARIABLES.get(name)
    present = value not in (None, "") if ":" in operator else value is not None
    meant = (word[1] if present else "") if "+" in operator else (value if present else word[1])
    return f"${{{name}{operator}{word[0]}}}", meant


_NAMES = st.sampled_from(["SET", "EMPTY", "UNSET"])
_TEMPLATES = st.recursive(
    st.text("a$:-+? é", max_size=4).map(lambda text: (text.replace("$", "$$"), text))
    | _NAMES.map(lambda name: (f"${{{name}}}", VARIABLES.get(name, ""))),
    lambda inner: (
        st.builds(_operation, _NAMES, st.sampled_from([":-", "-", ":+", "+"]), inner)
        | st.builds(lambda a, b: (a[0] + b[0], a[1] + b[1]), inner, inner)
    ),
    max_leaves=8,
)
_NOISE = st.lists(st.sampled_from([*"${}:-+?\\'\"=# \né", "SET", "${SET", "\nA="])).map("".join)


@SEEDED
@given(_TEMPLATES)
def test_nested_templates_mean_what_they_were_built_to(template):
    assert expanded(template[0]) == template[1]


@SEEDED
@given(_NOISE)
def test_any_text_gives_a_result_or_an_error(text):
    assert expanded(text.replace("$", "$$")) == text
    try:
        expanded(text)
    except Invalid as error:
        assert "${" in text and error.hint


def env(text):
    values, report = {}, Report()
    parse_env(text, ".env", values, VARIABLES, report)
    report.raise_errors()
    return values


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("# note\n\n  A=1\nexport B = 2 \nC: 3\nexport=4", {"A": "1", "B": "2", "C": "3", "export": "4"}),
        ("A=a #note\nB=b#c\nC='c #d' #note", {"A": "a", "B": "b#c", "C": "c #d"}),
        (
            "A='$SET\\n'\nB=\"$SET\\n\\$SET\"\nC=$SET\\n",
            {"A": "$SET\\n", "B": "value\n$SET", "C": "value\\n"},
        ),
        ('A="one\ntwo"\nB=${A}', {"A": "one\ntwo", "B": "one\ntwo"}),
        ("SET=own\nA=$SET", {"SET": "own", "A": "value"}),
        ("UNSET\nSET", {"SET": "value"}),
    ],
)
def test_env_files(text, values):
    assert env(text) == values


def test_errors_in_an_env_file_have_lines():
    found = problems(env, 'A="one\ntwo"\nmy key=1\n\nB=${\nC="open')
    assert [problem.partition(": ")[0] for problem in found] == [".env:3", ".env:5", ".env:6"]


def test_an_old_encoding_matters_only_in_a_value():
    load(one_service("user: $A"), {".env": "# né\nA=1".encode("cp1252")})
    [problem] = problems(load, one_service("tty: true"), {".env": "\nA=né".encode("cp1252")})
    assert problem.startswith(".env:2: A: the value is not valid UTF-8")


@pytest.mark.parametrize("keys", ["user: $A", "environment: [A]"])
def test_a_shell_variable_that_is_not_text_is_refused(keys):
    assert "not valid UTF-8" in problems(load, one_service(keys), environ={"A": "\udce9"})[0]


@SEEDED
@given(st.text())
def test_any_value_survives_double_quotes(value):
    quoted = value.replace("\\", "\\\\").replace('"', '\\"').replace("$", "\\$")
    assert env(f'A="{quoted}"\nB=1') == {"A": value, "B": "1"}


@SEEDED
@given(_NOISE)
def test_any_env_file_gives_variables_or_errors_with_lines(text):
    try:
        env(text)
    except ComposeError as error:
        assert all(1 <= problem.place.line <= text.count("\n") + 1 for problem in error.problems)
