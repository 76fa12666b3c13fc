"""What operators ask of nodes and pools, and how a node joins."""

from msgspec import UNSET
from msgspec.structs import replace

from orlop.control.ceilings import check_ceiling, excess
from orlop.control.network import check_facts
from orlop.control.requests import describe_node
from orlop.control.resuming import saved_on
from orlop.control.scaling import purchases, settings
from orlop.control.state import State
from orlop.control.tasks import is_lost, label, may_be_running
from orlop.model.errors import Conflict, Invalid, NotFound
from orlop.model.records import DEFAULT_POOL, Availability, Intent, Node, Pool, Token
from orlop.model.status import Desired
from orlop.model.units import plural
from orlop.model.validation import check_amounts, check_digest, check_name, check_strategy, suggestion
from orlop.model.views import JoinRequest, NodeChange, PoolChange

_NEWS = {"active": "was uncordoned", "cordoned": "was cordoned", "draining": "is being drained"}


def find_node(state: State, name: str) -> Node:
    if name not in state.nodes:
        raise NotFound(f"there is no node {name}", suggestion(name, state.nodes) or "See `orlop node ls`.")
    return state.nodes[name]


def find_pool(state: State, name: str) -> Pool:
    if name not in state.pools:
        raise NotFound(f"there is no pool {name}", suggestion(name, state.pools) or "See `orlop pool ls`.")
    return state.pools[name]


def join(state: State, request: JoinRequest, token: Token, *, beside_server: bool) -> None:
    check_name("a node", request.name)
    check_digest(request.token_hash)
    if existing := state.nodes.get(request.name):
        if existing.token == request.token_hash:
            return  # The agent did not hear our answer.
        raise Conflict(
            f"a node named {request.name} has already joined",
            f"Choose another name with --name, or remove the old node with `orlop node rm {request.name}`.",
        )
    if request.token_hash in state.tokens:
        raise Invalid("the node's secret is already in use")
    role = token.node_role or ("manager" if beside_server else "worker")
    node = Node(request.name, request.token_hash, request.facts, find_pool(state, token.pool).id, role)
    check_node(node)
    if token.purchase:
        node = purchases.admit(state, token, node)
    state.put(Token(request.token_hash, "node", node.id))
    state.put(node)
    state.agenda.joined[node.id] = None
    state.record("joined", f"the node joined the pool {node.pool}", node=node.id)


def check_node(node: Node) -> None:
    check_amounts("the node's amount", node.facts.resources)
    if node.facts.network:
        check_facts(node.facts.network)
    describe_node(node, None)  # The engine has checks of its own.


def change_node(state: State, name: str, change: NodeChange) -> None:
    node = find_node(state, name)
    if change.availability:
        node = replace(node, availability=Availability(change.availability), stop_pinned=change.stop_pinned)
        state.record(change.availability, f"the node {_NEWS[change.availability]}", node=name)
    if change.labels:
        if not all(change.labels):
            raise Invalid("a label needs a key")
        labels = node.labels | change.labels
        node = replace(
            node, labels={k: v for k, v in labels.items() if v is not None or k in node.facts.labels}
        )
        state.record("labelled", f"labels changed: {', '.join(change.labels)}", node=name)
    if change.reserved_for is not None:
        node = replace(node, reserved_for=change.reserved_for)
        state.record(
            "reserved", f"the node is now for {', '.join(change.reserved_for) or 'anyone'}", node=name
        )
    if change.pool is not None:
        node = replace(node, pool=find_pool(state, change.pool).id)
        state.record("moved", f"the node is now in the pool {node.pool}", node=name)
    check_node(node)
    state.put(node)


def remove_node(state: State, name: str) -> None:
    """For a lost node, this is the operator's word that nothing runs there any more."""
    node = find_node(state, name)
    if data := [volume.name for volume in state.volumes_on[name] if volume.app and not volume.forgotten]:
        raise Conflict(
            f"node {name} holds data: {', '.join(data[:10])}",
            "Move each with `orlop volume export` and `import`, or give it up with `orlop volume forget`.",
        )
    running = [task for task in state.tasks_on[name] if may_be_running(task) and not is_lost(state, task)]
    if running:
        raise Conflict(
            f"node {name} runs {plural(len(running), 'task')}", f"First run `orlop node drain {name}`."
        )
    if (saved := saved_on(state, name)) and not is_lost(state, saved[0]):
        raise Conflict(
            f"node {name} holds the memory of the suspended guest {label(saved[0])}",
            "Resume it and drain the node, or give its memory up with `orlop restart`.",
        )
    forget_node(state, node)


def forget_node(state: State, node: Node) -> None:
    """Once nothing can be running there."""
    name = node.id
    for task in [*state.tasks_on[name], *state.holds_on[name]]:
        # A slot that has finished keeps its record, or it would be run again.
        is_kept = (
            bool(task.status.saved_in) if task.is_saved else task.finished and task.desired is Desired.RUN
        )
        if not is_kept:
            state.delete(task)
    for volume in list(state.volumes_on[name]):
        state.delete(volume)
    state.delete(state.tokens[node.token])
    state.delete(node)
    state.record("removed", "the node was removed", node=name)


def set_pool(state: State, name: str, change: PoolChange, *, create: bool) -> None:
    check_name("a pool", name)
    if create and name in state.pools:
        raise Conflict(f"the pool {name} exists", "Change it with `orlop pool update`.")
    pool = Pool(name) if create else find_pool(state, name)
    fields = {
        field: value for field in change.__struct_fields__ if (value := getattr(change, field)) is not None
    }
    fields.pop("scaling", None)
    pool = replace(pool, **fields)
    if change.scaling is not UNSET:
        pool = settings.change(state, pool, change.scaling)
    check_strategy(pool.strategy)
    check_amounts("the default reservation", pool.default_reservation)
    for resource, ratio in pool.overcommit.items():
        if not 0 < ratio <= 1000 or resource == "gpu":
            raise Invalid(
                f"the overcommit ratio of {resource} is {ratio}",
                "A ratio is above 0 and at most 1000. GPUs are devices, and take none.",
            )
    check_amounts("the overcommit ratio", pool.overcommit)
    if pool.default_reservation.get("gpu"):
        raise Invalid("a default reservation cannot include GPUs", "A service must ask for those itself.")
    check_ceiling(pool)
    if change.ceiling:
        _check_tasks_fit(state, pool, [node.id for node in state.nodes.values() if node.pool == name])
    state.put(pool)
    state.record("pool", f"the pool {name} was {'created' if create else 'changed'}")


def _check_tasks_fit(state: State, pool: Pool, names: list[str]) -> None:
    for task in (task for name in names for task in state.tasks_on[name]):
        if may_be_running(task) and not task.leaving and (over := excess(pool, state.spec(task).task)):
            raise Conflict(
                f"{task.service} runs in the pool with {over}", "First make it smaller, or move it elsewhere."
            )


def remove_pool(state: State, name: str) -> None:
    pool = find_pool(state, name)
    if name == DEFAULT_POOL:
        raise Conflict("the default pool cannot be removed")
    if members := [node.id for node in state.nodes.values() if node.pool == name]:
        raise Conflict(f"the pool {name} has {plural(len(members), 'node')}", "Move or remove them first.")
    for service in state.services.values():
        if service.intent is not Intent.REMOVED and name in state.spec(service).placement.pools:
            raise Conflict(f"{service.id} names the pool {name}", "Change or remove that service first.")
    if users := [user.id for user in state.users.values() if name in user.pools]:
        raise Conflict(f"{users[0]} is confined to the pool {name}", "Change that user first.")
    settings.let_go(state, pool)
    state.delete(pool)
    state.record("pool", f"the pool {name} was removed")
