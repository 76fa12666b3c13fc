"""Requests as things to pack.

Affinity is settled here, by tying replicas into bundles, so that the search need know only of sizes, limits
and clashes. Requests that nothing tells apart become one item, since the search is quicker on fewer shapes.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from orlop.placement.fleet.catalogue import Catalogue, clash, distinct, total
from orlop.placement.request import Request

Bundle = tuple[Request, ...]  # One replica of each, on one machine. Most have a single member.
ANY_NUMBER = 2**40


@dataclass
class Item:
    amounts: Mapping[str, int]
    takers: tuple[bool, ...]  # By type.
    is_plain: bool  # Only its size and its takers matter.
    bundles: list[tuple[Bundle, int]]  # Each with its count. Only a plain item has more than one.

    @property
    def members(self) -> Bundle:
        return self.bundles[0][0]


@dataclass(frozen=True)
class Unfit:
    """Replicas that the fleet leaves out."""

    request: str
    count: int
    reason: str

    def __str__(self) -> str:
        return f"{self.request}: {self.reason}"


def most_per_machine(bundle: Bundle) -> int:
    kinds = distinct(bundle)
    if any(clash(a, b) for a, b in combinations(kinds, 2)):
        return 0
    solitary = [kind for kind in kinds if clash(kind, kind)]
    if any(sum(member is kind for member in bundle) > 1 for kind in solitary):
        return 0
    return min(_within_limits(bundle), 1 if solitary else ANY_NUMBER)


def _within_limits(bundle: Bundle) -> int:
    limited = [member for member in bundle if member.max_per_node]
    counts = Counter(member.name for member in bundle) if limited else {}
    return min((min(m.max_per_node // counts[m.name], ANY_NUMBER) for m in limited), default=ANY_NUMBER)


def make_items(requests: Sequence[Request], catalogue: Catalogue) -> tuple[list[Item], list[Unfit]]:
    bundles, unfit = _bundle([request for request in requests if request.count], catalogue)
    particular = {name for request in requests for name in request.anti_affinity}
    particular |= {r.name for r in requests if r.ports or r.max_per_node or r.anti_affinity}
    items: dict[Hashable, Item] = {}
    for index, (bundle, count) in enumerate(bundles):
        amounts, takers = total(bundle), catalogue.takers(bundle)
        if not any(takers):
            unfit += [Unfit(member.name, count, catalogue.why_none(member)) for member in bundle]
            continue
        is_plain = not any(member.name in particular for member in bundle)
        key = (tuple(sorted(amounts.items())), takers) if is_plain else index
        items.setdefault(key, Item(amounts, takers, is_plain, [])).bundles.append((bundle, count))
    return list(items.values()), unfit


def _bundle(requests: list[Request], catalogue: Catalogue) -> tuple[list[tuple[Bundle, int]], list[Unfit]]:
    followers = [r for r in requests if r.affinity and not any(catalogue.takers([r]))]
    following = set(map(id, followers))
    bundles: list[tuple[Bundle, int]] = [((r,), r.count) for r in requests if id(r) not in following]
    unfit = []
    while followers:
        # One that follows another follower waits for its turn. In a circle, none can be first.
        later = {request.name for request in followers}
        request = next((r for r in followers if later.isdisjoint(r.affinity)), followers[0])
        followers = [other for other in followers if other is not request]
        if left := _attach(request, bundles, catalogue):
            unfit.append(Unfit(request.name, left, catalogue.why_none(request)))
    return [entry for entry in bundles if entry[1]], unfit


def _attach(request: Request, bundles: list[tuple[Bundle, int]], catalogue: Catalogue) -> int:
    """Ties each replica to its partners, the smallest bundles first. Returns how many found none."""
    left = request.count
    while left and (chosen := _partners(request, bundles, catalogue)):
        count = min(left, *(bundles[index][1] for index in chosen))
        members = tuple(member for index in chosen for member in bundles[index][0])
        # Those that have it already get many more at once, or a long train would take as many rounds.
        copies = max(1, min(left // count, sum(member is request for member in members)))
        while copies > 1 and not _may_travel((*members, *[request] * copies), catalogue):
            copies //= 2
        bundles.append(((*members, *[request] * copies), count))
        for index in chosen:
            bundles[index] = (bundles[index][0], bundles[index][1] - count)
        left -= count * copies
    return left


def _may_travel(bundle: Bundle, catalogue: Catalogue) -> bool:
    return bool(most_per_machine(bundle)) and any(blank.takes(bundle) for blank in catalogue.blanks)


def _partners(request: Request, bundles: list[tuple[Bundle, int]], catalogue: Catalogue) -> list[int]:
    wanted = set(request.affinity)
    offered = [(i, b) for i, (b, count) in enumerate(bundles) if count and wanted & {m.name for m in b}]
    chosen: list[int] = []
    members: Bundle = ()
    for index, bundle in sorted(offered, key=lambda entry: len(entry[1])):
        if wanted.isdisjoint(member.name for member in bundle):
            continue
        joined = (*members, *bundle, request)
        if _may_travel(joined, catalogue):
            chosen.append(index)
            members = joined[:-1]
            wanted -= {member.name for member in bundle}
            if any(catalogue.takers(joined)):
                return chosen
    return []
