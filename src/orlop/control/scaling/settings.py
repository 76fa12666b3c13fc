"""What operators ask of a pool's scaling."""

from msgspec.structs import replace

from orlop.control.scaling.purchases import close, supplier
from orlop.control.state import State
from orlop.model.errors import Conflict
from orlop.model.records import Pool
from orlop.model.scaling import Scaling, check_scaling
from orlop.model.units import plural


def change(state: State, pool: Pool, scaling: Scaling | None) -> Pool:
    """New settings may be the cure, so what was learnt under the old ones is forgotten."""
    if scaling:
        check_scaling(scaling)
    if pool.scaling and not (scaling and scaling.provider == pool.scaling.provider):
        let_go(state, pool)
    elif pool.id in state.suppliers:
        state.put(replace(supplier(state, pool.id), shortages={}, refused={}, samples={}, sampled_at={}))
    return replace(pool, scaling=scaling)


def let_go(state: State, pool: Pool) -> None:
    """Without its provider, nothing could release the pool's machines."""
    own = list(state.purchases_in[pool.id])
    if count := len(state.machines_in[pool.id]) + sum(purchase.state == "ordering" for purchase in own):
        raise Conflict(
            f"the provider of the pool {pool.id} still has {plural(count, 'machine')}",
            f"Set max_nodes and the minimums to 0, and see `orlop why --pool {pool.id}` for what stays.",
        )
    for purchase in own:
        close(state, purchase)
    if pool.id in state.suppliers:
        state.delete(state.suppliers[pool.id])
