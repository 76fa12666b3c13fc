"""Tasks as plain processes, without root. docs/processes.md describes what they can rely on."""

from orlop.agent.drivers.process.driver import ProcessDriver

__all__ = ["ProcessDriver"]
