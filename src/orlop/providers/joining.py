"""How a machine that we start becomes the node that was ordered."""

from orlop.model.machines import Order

_NAMED = {"cpu": "--cpus", "memory": "--memory"}


def agent_flags(order: Order) -> list[str]:
    """The node offers what its type declares, since the purchase was planned on that."""
    flags = [f"--name={order.name}", "--join-wait=3600"]
    flags += [f"--label={key}={value}" for key, value in order.all_labels.items()]
    if order.type is None:
        return flags
    for name, amount in order.type.resources.items():
        text = f"{amount:.3f}".rstrip("0").removesuffix(".")
        flags.append(f"{_NAMED[name]}={text}" if name in _NAMED else f"--resource={name}={text}")
    if (drivers := order.type.drivers) is not None:
        flags += [f"--driver={driver}" for driver in drivers]
        flags += [] if "docker" in drivers else ["--no-docker"]
    return flags
