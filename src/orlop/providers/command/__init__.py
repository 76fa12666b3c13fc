"""Machines from the operator's own commands, on the terms of Galaxy's Swarm manager."""

from orlop.providers.command.provider import CommandProvider

__all__ = ["CommandProvider"]
