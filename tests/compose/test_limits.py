"""Input past a limit is refused. None of the bombs here could finish if it were expanded."""

import pytest

from orlop.model import limits
from tests.compose.support import load, one_service, problems, translated, web

TOO_MANY_NODES = "more than the limit of 1,000,000 YAML nodes"


def refusal(text, files=None):
    return "\n".join(problems(translated, text, files))


def test_the_size_of_a_file():
    text = one_service("tty: true")
    text += "#" * (limits.MAX_FILE_BYTES - len(text))
    load(text)
    assert refusal(text + "#") == "compose.yaml is larger than the limit of 4 MiB"


@pytest.mark.parametrize("level", ["[*a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}]}}"])
def test_alias_bombs(level):
    text = "x-0: &a0 {a: b}\n" + "".join(f"x-{n + 1}: &a{n + 1} {level.format(n)}\n" for n in range(60))
    assert TOO_MANY_NODES in refusal(text)


def test_few_aliases_of_much_text():
    assert "64 MiB of text" in refusal(f"x-a: &a {'a' * 2**20}\nx-b: [{'*a,' * 10_000}]")


def test_a_variable_that_multiplies():
    env = "A=aaaaaaaa\n" + "A=$A$A$A$A$A$A$A$A\n" * 40
    assert "expands to more than the limit of 4 MiB" in refusal(one_service("user: $A"), {".env": env})


def test_a_base_that_is_extended_too_often():
    base = f"  base: {{image: x, x-a: {'a' * 2**20}}}\n"
    assert "64 MiB of text" in refusal(
        "services:\n" + base + "".join(f"  s{n}: {{extends: base}}\n" for n in range(900))
    )


@pytest.mark.slow
def test_an_include_bomb():
    files = {f"{n}.yaml": f"include: [{n + 1}.yaml, {n + 1}.yaml]" for n in range(60)} | {"60.yaml": "{}"}
    assert TOO_MANY_NODES in refusal("include: [0.yaml]", files)


@pytest.mark.slow
def test_port_ranges_count_as_what_they_expand_to():
    assert TOO_MANY_NODES in refusal(
        one_service(f"expose: [{', '.join(f'{n}-65535' for n in range(1, 999))}]")
    )


def test_nesting():
    def nested(levels):
        return one_service("tty: true") + "x-a: " + "[" * (levels - 1) + "]" * (levels - 1)

    assert load(nested(limits.MAX_NESTING)).to_yaml()
    for levels in (limits.MAX_NESTING + 1, 100_000):
        assert refusal(nested(levels)) == "compose.yaml:5: nested deeper than the limit of 100 levels"


def test_nesting_through_aliases():
    text = "x-0: &a0 []\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))
    assert refusal(text) == "compose.yaml:100: nested deeper than the limit of 100 levels"


def test_nested_variables():
    assert "limit of 100 levels" in refusal(one_service("user: " + "${A:-" * 2000 + "}" * 2000))


def test_a_long_line_of_bases():
    text = (
        "services:\n" + "".join(f"  s{n}: {{extends: s{n + 1}}}\n" for n in range(900)) + "  s900: {image: x}"
    )
    assert "limit of 100 levels" in refusal(text)


def test_services_count_over_all_files():
    text = "services:\n" + "".join(f"  s{n}: {{image: x}}\n" for n in range(limits.MAX_SERVICES))
    load(text)
    more = {"compose.override.yaml": one_service("tty: true")}
    assert "1,001 services are more than the limit of 1,000" in refusal(text, more)


def test_replicas():
    assert web(f"scale: {limits.MAX_REPLICAS}").replicas == limits.MAX_REPLICAS
    assert "more than the limit of 100,000" in refusal(one_service(f"scale: {limits.MAX_REPLICAS + 1}"))


def test_the_size_of_a_secret_or_config():
    most = "a" * limits.MAX_CONTENT_BYTES
    text = one_service("secrets: [s]\nconfigs: [c]") + "secrets: {s: {file: s}}\nconfigs: {c: {content: %s}}"
    translated(text % most, {"s": most})
    assert refusal(text % (most + "a"), {"s": most + "a"}).count("larger than the limit of 1 MiB") == 2


def test_errors_stop_at_a_hundred():
    assert len(problems(load, one_service(f"dns: [{'1,' * 500}]"))) == 100
