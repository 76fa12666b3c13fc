"""Getting and releasing machines. A plug-in is a `Provider`, named in the entry points `orlop.providers`."""

from orlop.model.errors import Invalid, Unavailable
from orlop.model.machines import Machine, Order, Refused, SoldOut
from orlop.providers.base import Account, Provider

__all__ = ["Account", "Invalid", "Machine", "Order", "Provider", "Refused", "SoldOut", "Unavailable"]
