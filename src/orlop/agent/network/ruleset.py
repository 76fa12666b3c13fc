"""An nftables table as data, and the script that turns one such table into another in one transaction."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Set(NamedTuple):
    kind: str  # set or map.
    declaration: str
    elements: Mapping[str, str]  # In a set, the values are empty.


class Chain(NamedTuple):
    rules: tuple[str, ...]
    hook: str = ""


@dataclass
class Ruleset:
    name: str  # With its family.
    sets: dict[str, Set] = field(default_factory=dict)
    chains: dict[str, Chain] = field(default_factory=dict)


def deletion(name: str) -> str:
    """Adding it first makes this succeed if there is none."""
    return f"add table {name}\ndelete table {name}\n"


def script(old: Ruleset | None, new: Ruleset) -> str:
    """With no `old`, it replaces whatever is there. A name's declaration or hook must be the same in both."""
    start = "" if old else f"{deletion(new.name)}add table {new.name}\n"
    old = old or Ruleset(new.name)
    steps = (_additions, _elements, _rules, _removals)
    return start + "".join(f"{line}\n" for step in steps for line in step(old, new))


def _additions(old: Ruleset, new: Ruleset) -> Iterator[str]:
    for name, chain in new.chains.items():
        if name not in old.chains:
            yield f"add chain {new.name} {name}" + (f" {{ {chain.hook}; }}" if chain.hook else "")
    for name, each in new.sets.items():
        if name not in old.sets:
            yield f"add {each.kind} {new.name} {name} {{ {each.declaration}; }}"


def _elements(old: Ruleset, new: Ruleset) -> Iterator[str]:
    for name, each in new.sets.items():
        before = old.sets[name].elements if name in old.sets else {}
        if gone := sorted(key for key, _ in before.items() - each.elements.items()):
            yield f"delete element {new.name} {name} {{ {', '.join(gone)} }}"
        if come := sorted(each.elements.items() - before.items()):
            listed = ", ".join(f"{key} : {value}" if value else key for key, value in come)
            yield f"add element {new.name} {name} {{ {listed} }}"


def _rules(old: Ruleset, new: Ruleset) -> Iterator[str]:
    for name, chain in new.chains.items():
        if chain != old.chains.get(name):
            if name in old.chains:
                yield f"flush chain {new.name} {name}"
            yield from (f"add rule {new.name} {name} {rule}" for rule in chain.rules)


def _removals(old: Ruleset, new: Ruleset) -> Iterator[str]:
    for name in sorted(old.chains.keys() - new.chains.keys()):
        yield f"flush chain {new.name} {name}"
        yield f"delete chain {new.name} {name}"
    for name in sorted(old.sets.keys() - new.sets.keys()):
        yield f"delete {old.sets[name].kind} {new.name} {name}"
