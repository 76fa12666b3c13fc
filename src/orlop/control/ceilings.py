"""The most that one task may ask of a pool."""

from orlop.model.errors import Invalid
from orlop.model.records import Pool
from orlop.model.spec import ServiceSpec, TaskSpec
from orlop.model.units import format_amount

_RESOURCES = ("cpu", "memory")


def excess(pool: Pool, task: TaskSpec) -> str:
    """What the task has over the pool's ceiling, if anything. Its limit counts as its reservation does."""
    for name, most in pool.ceiling.items():
        limit = task.limits.cpu if name == "cpu" else task.limits.memory_bytes
        if (asked := max(limit, task.reservations.get(name, 0))) > most:
            return (
                f"{name} of {format_amount(name, asked)}, "
                f"and the pool {pool.id} allows a task {format_amount(name, most)}"
            )
    return ""


def refusal(pools: list[Pool], spec: ServiceSpec) -> str:
    """Empty if any of the pools allows the service's tasks."""
    causes = [excess(pool, spec.task) for pool in pools]
    return f"service {spec.name} asks for {'; and for '.join(causes[:5])}" if causes and all(causes) else ""


def check_ceiling(pool: Pool) -> None:
    for name, most in pool.ceiling.items():
        if name not in _RESOURCES:
            raise Invalid(f"a ceiling is for cpu or memory, not {name!r}")
        if not 0 < most < 2**52:
            raise Invalid(f"the ceiling of {name} is {most}", "It must be finite, and above 0.")
        if pool.default_reservation.get(name, 0) > most:
            raise Invalid(f"the default reservation of {name} is above the pool's ceiling")
