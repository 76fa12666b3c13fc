"""What to build, for whoever runs `docker build`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from orlop.compose import files
from orlop.compose.engine import extra_hosts, ulimits
from orlop.compose.problems import Report
from orlop.compose.storage import check_has_source
from orlop.compose.tree import Map


@dataclass(frozen=True)
class BuildSecret:
    id: str
    file: str = ""  # If this is empty, it is `value`.
    value: str = field(default="", repr=False)


@dataclass(frozen=True)
class Build:
    context: str  # An absolute path, or a URL.
    dockerfile: str = ""  # Absolute, unless the context is a URL. Empty beside `dockerfile_inline`.
    dockerfile_inline: str = ""
    image: str = ""  # The service's, if it names one.
    target: str = ""
    args: dict[str, str] = field(default_factory=dict, repr=False)
    labels: dict[str, str] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ()  # The service's `platform`, where the build names none.
    additional_contexts: dict[str, str] = field(default_factory=dict)  # To a path, URL or service:NAME.
    secrets: tuple[BuildSecret, ...] = ()
    ssh: dict[str, str] = field(default_factory=dict)  # An id to the path of a key, or to "" for the agent.
    cache_from: tuple[str, ...] = ()
    cache_to: tuple[str, ...] = ()
    no_cache: bool = False
    no_cache_filter: tuple[str, ...] = ()
    pull: bool = False
    network: str = ""
    extra_hosts: tuple[str, ...] = ()  # NAME:ADDRESS
    isolation: str = ""
    privileged: bool = False
    entitlements: tuple[str, ...] = ()
    shm_size: int = 0
    ulimits: dict[str, tuple[int, int]] = field(default_factory=dict)  # Soft and hard.
    provenance: str = ""
    sbom: str = ""

    @property
    def bases(self) -> dict[str, str]:
        """Those of the additional contexts that are other services' images, each with its service."""
        return {
            key: place.removeprefix("service:")
            for key, place in self.additional_contexts.items()
            if place.startswith("service:")
        }


_AS_WRITTEN = """
    additional_contexts args cache_from cache_to dockerfile_inline entitlements isolation labels network
    no_cache no_cache_filter privileged provenance pull sbom shm_size ssh tags target
"""


def build_of(service: Map, model: Map, report: Report) -> Build:
    build = service["build"]
    context, dockerfile = build["context"], build.get("dockerfile", "")
    if dockerfile and os.path.isabs(context):
        dockerfile = os.path.normpath(Path(context, dockerfile))
    return Build(
        context=context,
        dockerfile=dockerfile,
        image=service.get("image", ""),
        platforms=tuple(build.get("platforms") or filter(None, [service.get("platform")])),
        secrets=tuple(_secret(use, model["secrets"][use["source"]], report) for use in build.seq("secrets")),
        extra_hosts=extra_hosts(build),
        ulimits=ulimits(build),
        **build.pick(_AS_WRITTEN),
    )


def _secret(use: Map, definition: Map, report: Report) -> BuildSecret:
    if (
        check_has_source(definition, report)
        and "file" in definition
        and not os.path.exists(definition["file"])
    ):
        report.error(definition.at("file"), f"{files.shown(Path(definition['file']))} does not exist")
    for key in ("uid", "gid", "mode"):
        if key in use:
            report.warn(use.at(key), "is ignored in a build", "Set it on the Dockerfile's RUN --mount.")
    return BuildSecret(
        use.get("target") or use["source"], definition.get("file", ""), definition.get("_value", "")
    )
