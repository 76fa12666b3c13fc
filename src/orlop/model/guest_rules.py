"""What a submitted service may ask of a guest."""

from orlop.model import guest as limits
from orlop.model.errors import Invalid
from orlop.model.guest import Asset, check_checksum, check_disk_size, check_guest, check_url
from orlop.model.spec import ServiceSpec, TaskSpec
from orlop.model.units import format_number, format_size


def check_guest_service(spec: ServiceSpec) -> None:
    task = spec.task
    if (task.driver == "vm") != bool(task.guest):
        raise Invalid("the vm driver needs a guest, and no other takes one")
    if task.guest is None:
        return
    check_guest(task.guest)
    for role, asset in task.guest.assets.items():
        _check_asset(role, asset)
    check_size(task)
    check_disks(task)
    if task.command or task.entrypoint or task.post_start or task.pre_stop or task.health.kind == "command":
        raise Invalid("Orlop runs no commands inside a guest", "Put them in its cloud-init user data.")
    if "start-first" in (spec.update.order, spec.rollback.order):
        raise Invalid("a guest cannot be updated start-first, since its successor takes over its address")
    if spec.schedule and spec.schedule.overlap == "allow":
        raise Invalid("a guest's runs cannot overlap, since they have one address")


def check_size(task: TaskSpec) -> None:
    cores, memory_bytes = task.limits.cpu, task.limits.memory_bytes
    if not 1 <= cores <= limits.MOST_CORES or cores % 1:
        raise Invalid(
            f"a guest cannot have {format_number(cores)} cores",
            f"Give it a whole number up to {limits.MOST_CORES}. Its reservation may be a fraction.",
        )
    if memory_bytes < limits.LEAST_MEMORY_BYTES:
        raise Invalid(f"a guest needs at least {format_size(limits.LEAST_MEMORY_BYTES)} of memory")
    if task.reservations.get("gpu"):
        raise Invalid("a guest cannot be given a GPU")


def check_disks(task: TaskSpec) -> None:
    if len(task.mounts) > limits.MOST_DISKS:
        raise Invalid(f"a guest may have up to {limits.MOST_DISKS} volumes")
    for mount in task.mounts:
        if (
            mount.kind != "volume"
            or mount.subpath
            or mount.driver not in ("", "local")
            or mount.driver_options
        ):
            raise Invalid(
                f"what is mounted at {mount.target} is not a plain volume, and only those can be disks",
                "Use a named volume with no driver, or a config for a single file.",
            )
        check_disk_size(mount.disk_bytes)


def _check_asset(role: str, asset: Asset) -> None:
    if asset.is_url:
        check_url(asset.source)
    elif not asset.checksum.startswith("sha256:"):
        raise Invalid(f"the {role} {asset.source} was not uploaded")
    check_checksum(asset.checksum)
