"""Providers by name: our own, and then those that installed packages declare."""

from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from orlop.model.errors import Invalid
from orlop.model.scaling import Scaling
from orlop.model.validation import suggestion
from orlop.providers.base import Account, Provider

GROUP = "orlop.providers"
_BUILT_IN = {
    "command": "orlop.providers.command:CommandProvider",
    "ec2": "orlop.providers.ec2:Ec2Provider",
    "local": "orlop.providers.local:LocalProvider",
}


def open_provider(scaling: Scaling, account: Account) -> Provider:
    """Raises `Invalid` if there is no such provider, or if it cannot work with these settings."""
    provider = _find(scaling.provider)(scaling.settings, account)
    for kind in scaling.types or (None,):
        try:
            provider.check(kind)
        except Invalid as error:
            whose = f"the provider {scaling.provider}" + (f", for the type {kind.name}" if kind else "")
            raise Invalid(f"{whose}: {error.message}", error.hint) from None
    return provider


def check_provider(scaling: Scaling) -> None:
    open_provider(scaling, Account("check", "check", Path("/nonexistent")))


def _find(name: str) -> type[Provider]:
    if name in _BUILT_IN:
        entry = EntryPoint(name, _BUILT_IN[name], GROUP)
    elif name in (installed := entry_points(group=GROUP)).names:
        entry = installed[name]
    else:
        known = sorted({*_BUILT_IN, *installed.names})
        hint = suggestion(name, known) or f"Those installed are {', '.join(known)}."
        raise Invalid(f"there is no provider named {name!r}", hint)
    try:
        found = entry.load()
    except Exception as error:  # Importing runs other people's code.
        hint = "Install orlop[aws]." if name == "ec2" else ""
        raise Invalid(f"the provider {name} cannot be loaded from {entry.value}: {error}", hint) from error
    if not (isinstance(found, type) and issubclass(found, Provider)):
        raise Invalid(f"the provider {name}, {entry.value}, is not a subclass of orlop.providers.Provider")
    return found
