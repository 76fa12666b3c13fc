"""How one file reads. These need no Docker Compose; test_oracle.py compares with it at length."""

import pytest

from tests.compose.support import load, one_service, problems


def read(keys, rest="", **flags):
    return load(one_service(keys) + rest, **flags).config()["services"]["web"]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("no", "no"),
        ("22:22", "22:22"),
        ("True", "true"),
        ("1.10", "1.1"),
        ("'1.10'", "1.10"),
        ("0440", "288"),
        ("089", "89"),
        ("1e6", "1e+06"),
        ("-.inf", "-Inf"),
        ("2024-01-01", "2024-01-01 00:00:00 +0000 UTC"),
        ("~", None),
    ],
)
def test_unquoted_values_are_typed_and_printed_again(written, value):
    assert read(f"environment:\n  A: {written}")["environment"] == {"A": value}


@pytest.mark.parametrize(("written", "mode"), [("0440", "0440"), ('"440"', "0440"), ("365", "0555")])
def test_modes(written, mode):
    service = read(f"secrets: [{{source: s, mode: {written}}}]", "secrets: {s: {file: s}}")
    assert service["secrets"][0]["mode"] == mode


def test_merge_keys_are_shallow_and_the_first_wins():
    text = """
        x-a: &a {image: a, environment: {A: 1}}
        x-b: &b {image: b, user: b}
        services:
          web: {environment: {OWN: 1}, <<: [*a, *b]}
    """
    service = load(text).config()["services"]["web"]
    assert (service["image"], service["user"], service["environment"]) == ("a", "b", {"OWN": "1"})


def test_variables_are_put_in_before_values_are_typed():
    service = read("deploy: {replicas: '${N:-3}'}\ntty: $TTY", environ={"TTY": "true"})
    assert (service["deploy"]["replicas"], service["tty"]) == (3, True)


def test_a_variable_is_not_interpolated_twice():
    service = read("volumes: ['$FROM:/a']\nhostname: $FROM", environ={"FROM": "/$HOME"})
    assert service["volumes"][0]["source"] == service["hostname"] == "/$$HOME"


def test_a_command_cut_short_draws_a_warning():
    project = load(one_service("command: make && make install"))
    assert project.config()["services"]["web"]["command"] == ["make"]
    assert str(project.warnings[0]).startswith("compose.yaml:4: services.web.command: no shell runs this")


def test_a_process_needs_no_image_and_only_yaml_keeps_our_keys():
    project = load("services: {web: {command: a, x-orlop: {driver: process}}}")
    assert "x-orlop" not in project.config()["services"]["web"]
    assert "driver: process" in project.to_yaml()


CLEAN = one_service(
    "environment:\n  GREETING: héllo 世界 😀\n  NOTE: |\n    a\n    b\nhostname: $FROM_ENV\nenv_file: .env"
)
CLEAN_ENV = 'FROM_ENV=né\nLINES="a\nb"\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_make_no_difference(encoding, newline):
    expected = load(CLEAN, {".env": CLEAN_ENV}).config()
    text, env = (text.replace("\n", newline).encode(encoding) for text in (CLEAN, CLEAN_ENV))
    assert load(text, {".env": env}).config() == expected
    assert expected["services"]["web"]["environment"]["GREETING"] == "héllo 世界 😀"


def test_an_old_encoding_is_refused_with_its_line():
    assert problems(load, one_service("user: né").encode("cp1252")) == [
        "line 4 of compose.yaml is not valid UTF-8. Save the file as UTF-8."
    ]


class TestDeliberateDifferences:
    def test_reset_removes_a_variable_from_a_list_too(self):
        override = {"compose.override.yaml": "services: {web: {environment: {A: !reset }}}"}
        assert read("environment: [A=1, B=2]", files=override)["environment"] == {"B": "2"}

    def test_a_label_may_start_with_x(self):
        assert read("labels: {x-team: a}")["labels"] == {"x-team": "a"}

    def test_braces_in_a_default_are_balanced(self):
        assert read("hostname: ${A:-{{.Task.Slot}}}-b", environ={"A": "a"})["hostname"] == "a-b"

    def test_repeated_items_are_dropped(self):
        service = read("ports: [80:80, {target: 80, published: 80}]\nsecurity_opt: [a, a]")
        assert (len(service["ports"]), service["security_opt"]) == (1, ["a"])
