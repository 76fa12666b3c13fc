"""What `orlop doctor` can tell from the state alone."""

from orlop.control import discovery
from orlop.control.network import node_network
from orlop.control.state import State
from orlop.model.records import Node
from orlop.model.views import Check

_CLOCK_TOLERANCE_S = 2.0


def check_cluster(state: State) -> list[Check]:
    problems = discovery.for_traefik(state, via_nodes=False).problems
    checks = [
        Check(
            "traefik", "warning", f"{service} is left out: {problem}", "Mend its labels, and deploy it again."
        )
        for service, problem in problems.items()
    ]
    if wanting := sorted(state.addresses.wanting):
        checks.append(
            Check(
                "network",
                "fault",
                f"the range {state.addresses.settings.range} has nothing left for {', '.join(wanting[:10])}",
                "Stop all apps, and choose a larger one with `orlop network set --range`.",
            )
        )
    return checks


def check_node(state: State, node: Node) -> list[Check]:
    facts, network = node.facts, node_network(state, node)
    checks = []
    if "docker" in facts.drivers:
        checks.append(Check("engine", "ok", "it answers"))
    elif cause := facts.missing_drivers.get("docker"):
        checks.append(Check("engine", "warning" if facts.drivers else "fault", *_apart(cause)))
    if facts.problem:
        checks.append(Check("node", "fault", f"it takes no new work: {facts.problem}", "Free some space."))
    checks += [Check("node", "warning", *_apart(warning)) for warning in facts.warnings]
    if network.state == "joined":
        secrecy = "encrypted" if network.encrypted else "not encrypted"
        checks.append(Check("network", "ok", f"{network.subnet}, over {network.mode}, {secrecy}"))
    elif network.state == "off":
        checks.append(Check("network", "fault", *_apart(network.problem)))
    elif network.state == "joining":
        checks.append(Check("network", "warning", "it has yet to join", "Ask again in a moment."))
    else:
        checks.append(Check("network", "ok", "it does not need the cluster's network"))
    return checks


def check_clock(asked_at: float, began_at: float, ended_at: float, answered_at: float) -> Check:
    """The middle two are by the node's clock. If that is right they lie between the others, at any delay."""
    behind_s, ahead_s = asked_at - began_at, ended_at - answered_at
    if max(behind_s, ahead_s) <= _CLOCK_TOLERANCE_S:
        return Check("clock", "ok", "it agrees with the server's")
    how = f"{behind_s:.0f} s behind" if behind_s > 0 else f"{ahead_s:.0f} s ahead of"
    return Check(
        "clock", "fault", f"it is at least {how} the server's", "Run `timedatectl set-ntp true` on both."
    )


def _apart(problem: str) -> tuple[str, str]:
    """An error's text is its cause, and then its advice."""
    cause, _, advice = problem.partition(". ")
    return cause, advice and f"{advice.rstrip('.')}."
