"""Placement constraints: Swarm's, plus lists, presence and numbers.

    node.role == manager              node.labels.disk != hdd
    node.labels.model in (T4, A10)    node.labels.zone not in (x, y)
    node.labels.ssd                   !node.labels.ssd
    node.labels.cores >= 8

As in Swarm, values and attribute names ignore case, label keys do not, and a node without the label passes
`!=` and fails `==`.
"""

import ipaddress
import operator
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

from orlop.model.errors import Invalid

STRATEGIES: tuple[str, ...] = ("spread", "least-loaded", "fewest-tasks", "most-tasks", "pack")

NODE_LABEL = "node.labels."
ENGINE_LABEL = "engine.labels."
ATTRIBUTES = (
    "node.id",
    "node.name",
    "node.hostname",
    "node.ip",
    "node.role",
    "node.pool",
    "node.platform.os",
    "node.platform.arch",
)

_MAX_LENGTH = 65_536
_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_HEAD = re.compile(r"(!?)\s*([\w./-]+)\s*(==|!=|<=|>=|<|>|not\s+in\b|in\b|)\s*", re.I | re.A)
_NUMBER = re.compile(r"[+-]?(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40})(?:e[+-]?\d{1,3})?", re.A)
# These would let `a == b && c == d` or `a == "b"` pass as one value that no node has.
_NOT_IN_VALUES = re.compile(r"""[=!<>&,"'\x00-\x1f]""")
_EXAMPLE = "Write it like node.labels.zone == east, or node.labels.model in (T4, A10)."


@dataclass(frozen=True, slots=True)
class Constraint:
    """`operator` is `in`, `present` or a comparison, and `negated` inverts it: `!=` is `not in` one value."""

    text: str
    attribute: str
    operator: str
    values: tuple[str, ...] = ()  # Normalised.
    negated: bool = False

    def __str__(self) -> str:
        return self.text

    @property
    def is_lookup(self) -> bool:
        """Whether a node's value passes just by being one of `values`, or, if negated, none of them."""
        return self.operator == "in" and self.attribute != "node.ip"

    def matches(self, value: str | None) -> bool:
        """Whether a node passes, given its value of `attribute`, or None if it has none."""
        return (value is not None and self._holds(normalise(self.attribute, value))) != self.negated

    def _holds(self, value: str) -> bool:
        if self.is_lookup:
            return value in self.values
        if self.operator == "in":
            return _in_networks(value, self.values)
        if self.operator == "present":
            return True
        if not _NUMBER.fullmatch(value):
            return False
        return bool(_COMPARISONS[self.operator](Decimal(value), Decimal(self.values[0])))


def normalise(attribute: str, value: str) -> str:
    """The form in which two values of an attribute are equal if they mean the same."""
    value = value.casefold()
    return _ARCHITECTURES.get(value, value) if attribute == "node.platform.arch" else value


def parse_constraint(text: str) -> Constraint:
    if not isinstance(text, str):
        raise Invalid(f"constraint {text!r} is not text", _EXAMPLE)
    if len(text) > _MAX_LENGTH:
        raise Invalid(f"constraint {text[:60]!r}... is longer than {_MAX_LENGTH:,} characters")
    return _parse(text)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Constraint:
    stripped = text.strip()
    head = _HEAD.match(stripped)
    if not head:
        raise _malformed(text, "does not start with an attribute")
    absent, word, rest = bool(head[1]), " ".join(head[3].lower().split()), stripped[head.end() :]
    attribute = _attribute(text, head[2])
    if not word:
        if rest:
            raise _malformed(text, "has no operator: ==, !=, in, not in, <, <=, > or >=")
        return Constraint(stripped, attribute, "present", negated=absent)
    if absent:
        raise _malformed(text, "has both ! and an operator")
    items = _items(text, rest) if word.endswith("in") else [rest]
    values = tuple(_value(text, attribute, item.strip()) for item in items)
    if word not in _COMPARISONS:
        return Constraint(stripped, attribute, "in", values, negated=word in ("!=", "not in"))
    if not _NUMBER.fullmatch(values[0]):
        raise _malformed(text, f"compares with {rest!r}, which is not a number")
    return Constraint(stripped, attribute, word, values)


def _attribute(text: str, name: str) -> str:
    if name.lower() in ATTRIBUTES:
        return name.lower()
    for prefix in (NODE_LABEL, ENGINE_LABEL):
        if name.lower().startswith(prefix) and len(name) > len(prefix):
            return prefix + name[len(prefix) :]
    raise Invalid(
        f"constraint {text!r} names the unknown attribute {name!r}",
        f"Use {NODE_LABEL}KEY, {ENGINE_LABEL}KEY or one of {', '.join(ATTRIBUTES)}.",
    )


def _items(text: str, rest: str) -> list[str]:
    inside = rest[1:-1]
    if not (rest.startswith("(") and rest.endswith(")")) or "(" in inside or ")" in inside:
        raise _malformed(text, "needs one list of values in parentheses")
    return inside.split(",")


def _value(text: str, attribute: str, value: str) -> str:
    if not value:
        raise _malformed(text, "lacks a value")
    if stray := _NOT_IN_VALUES.search(value):
        raise _malformed(text, f"has {stray[0]!r} in its value")
    if attribute == "node.ip":
        try:
            ipaddress.ip_network(value, strict=False)
        except ValueError:
            raise _malformed(text, f"has {value!r}, which is neither an address nor a network") from None
    return normalise(attribute, value)


def _in_networks(value: str, networks: tuple[str, ...]) -> bool:
    try:
        address = ipaddress.ip_address(value)
    except ValueError:
        return False
    return any(address in ipaddress.ip_network(network, strict=False) for network in networks)


def _malformed(text: str, problem: str) -> Invalid:
    return Invalid(f"constraint {text!r} {problem}", _EXAMPLE)
