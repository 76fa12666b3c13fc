"""Variables in values: $V, ${V}, ${V-default}, ${V+replacement}, ${V?error}, and those with a colon."""

import re
from collections.abc import Callable, Iterator, Mapping

from orlop.compose.files import valid_text
from orlop.compose.problems import ComposeError, Place, Report
from orlop.compose.syntax import BROKEN, RESET, Node
from orlop.model.errors import Invalid
from orlop.model.limits import MAX_FILE_BYTES, MAX_NESTING
from orlop.model.units import format_size

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$(?:\$|(?P<bare>{_NAME})|\{{(?:(?P<name>{_NAME})(?:\}}|(?P<operator>:?[-+?])))?)")
_BRACE = re.compile(r"[{}\n]")


def interpolate(text: str, variables: Mapping[str, str], unset: Callable[[str], None], depth: int = 0) -> str:
    """`unset` hears of each variable that is read as empty for want of a value."""
    if depth > MAX_NESTING:
        raise Invalid(f"variables are nested deeper than the limit of {MAX_NESTING} levels")
    pieces, length = [], 0
    for piece in _pieces(text, variables, unset, depth):
        pieces.append(piece)
        length += len(piece)
        if length > MAX_FILE_BYTES:
            raise Invalid(f"the value expands to more than the limit of {format_size(MAX_FILE_BYTES)}")
    return "".join(pieces)


def _pieces(
    text: str, variables: Mapping[str, str], unset: Callable[[str], None], depth: int
) -> Iterator[str]:
    position = 0
    while match := _REFERENCE.search(text, position):
        yield text[position : match.start()]
        position = match.end()
        name = match["bare"] or match["name"]
        if match[0] == "$$":
            yield "$"
        elif not name:
            raise _malformed()
        elif operator := match["operator"]:
            end = _closing_brace(text, position)
            value, word = _choose(name, operator, text[position:end], variables)
            yield value or interpolate(word, variables, unset, depth + 1)
            position = end + 1
        elif name in variables:
            yield variables[name]
        else:
            unset(name)
    yield text[position:]


def _choose(name: str, operator: str, word: str, variables: Mapping[str, str]) -> tuple[str, str]:
    """Either a value, or a word still to be interpolated."""
    present = bool(variables.get(name)) if operator[0] == ":" else name in variables
    if operator[-1] == "+":
        return "", word if present else ""
    if present:
        return variables[name], ""
    if operator[-1] == "?":
        message = f"the required variable {name} has no value" + (f": {word.rstrip('.')}" if word else "")
        raise Invalid(message, "Set it in the shell or in .env.")
    return "", word


def _closing_brace(text: str, start: int) -> int:
    """Braces nest, as in ${A:-{"b": 1}}. Where they do not balance, the line's last one closes."""
    depth, last = 1, -1
    for match in _BRACE.finditer(text, start):
        if match[0] == "\n":
            break
        if match[0] == "{":
            depth += 1
            continue
        depth, last = depth - 1, match.start()
        if not depth:
            break
    if last < 0:
        raise _malformed()
    return last


def _malformed() -> Invalid:
    return Invalid(
        "'${' starts no valid variable", "Write ${NAME} or ${NAME:-default}, or $$ for a dollar sign."
    )


def interpolate_at(text: str, at: Place, variables: Mapping[str, str], report: Report) -> str:
    def unset(name: str) -> None:
        report.warn(at, f"the variable {name} is not set, so it is empty", "Write $$ for a dollar sign.")

    result = valid_text(interpolate(text, variables, unset))
    report.grow(at, text.count("$"), len(result))
    return result


def interpolate_node(node: Node, at: Place, variables: Mapping[str, str], report: Report) -> Node:
    """Values are interpolated, and keys are not."""

    def child(key: str | int, node: Node) -> Node:
        if node.tag == RESET or (isinstance(node.value, str) and "$" not in node.value):
            return node
        return interpolate_node(node, at.child(key, node.line), variables, report)

    value = node.value
    if isinstance(value, dict):
        value = {key: child(key, item) for key, item in value.items()}
    elif isinstance(value, list):
        value = [child(index, item) for index, item in enumerate(value)]
    elif isinstance(value, str) and "$" in value:
        try:
            value = interpolate_at(value, at, variables, report)
        except ComposeError:
            raise
        except Invalid as error:
            report.error(at, error.message, error.hint)
            return Node("", node.line, BROKEN)
    return Node(value, node.line, node.tag)
