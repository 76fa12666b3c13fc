"""Tasks as containers, on Docker or on Podman's Docker-compatible socket. See docs/containers.md."""

from orlop.agent.drivers.docker.driver import DockerDriver

__all__ = ["DockerDriver"]
