"""Getting images, and removing those that we got once they have gone unused."""

import base64
import json
import posixpath
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from orlop.agent.drivers.base import Launch, Site
from orlop.agent.drivers.concurrency import Shared
from orlop.agent.drivers.docker.api import Api, Json, Refused, route
from orlop.agent.drivers.docker.failures import could_not_fetch
from orlop.model.errors import CouldNotStart
from orlop.model.spec import HealthCheck, RegistryLogin, TaskSpec

KEEP_UNUSED_S = 6 * 3600  # Long enough for a rollback, or a job's next run, to find its image.

_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64", "i386": "386"}


@dataclass(frozen=True)
class Image:
    id: str
    architecture: str
    entrypoint: tuple[str, ...]
    volumes: tuple[str, ...]
    health: HealthCheck | None


class _Fetched(msgspec.Struct):
    name: str
    used_at: float


class Images:
    def __init__(self, api: Api, site: Site) -> None:
        self._api = api
        self._site = site
        self._runs: Shared[Image] = Shared()
        self._file = site.directory / "images.json"
        self._fetched: dict[str, _Fetched] = {}  # By image id.
        # Without the list we remove nothing, which is safe.
        with suppress(OSError, msgspec.DecodeError):
            self._fetched = msgspec.json.decode(self._file.read_bytes(), type=dict[str, _Fetched])

    async def get(self, launch: Launch, *, refresh: bool = False) -> Image:
        """The task's image, fetched if it is absent. With `refresh` the registry is asked in any case."""
        spec = launch.spec
        # The login is in the key so that one task's wrong password does not fail another task.
        key = (
            tagged(spec.image),
            spec.platform,
            spec.image_blob,
            spec.pull == "never",
            launch.login,
            refresh,
        )
        try:
            image = await self._runs.run(key, lambda: self._get(spec, launch.login, refresh))
        except Refused as error:
            raise could_not_fetch(spec.image, error.reason) from error
        if fetched := self._fetched.get(image.id):
            fetched.used_at = time.time()
        return image

    async def prune(self, names_in_use: Collection[str]) -> None:
        if not self._fetched:
            return
        names = set(map(tagged, names_in_use))
        ids = {_bare(container["ImageID"]) for container in await self._api.containers(stopped_too=True)}
        for image_id, fetched in list(self._fetched.items()):
            if image_id in ids or (fetched.name in names and await self._has_name(image_id, fetched.name)):
                fetched.used_at = time.time()
            elif time.time() - fetched.used_at >= KEEP_UNUSED_S:
                with suppress(Refused):  # It has come into use, or another image is built on it.
                    await self._remove(image_id, fetched.name)
                    self._fetched.pop(image_id, None)
        self._save()

    async def _get(self, spec: TaskSpec, login: RegistryLogin | None, refresh: bool) -> Image:
        name = tagged(spec.image)
        before = await self._inspect(name)
        if before and _suits(before, spec.platform) and (spec.image_blob or not refresh):
            return before
        await self._fetch(name, spec, login)
        image = await self._inspect(name)
        if image is None:
            raise could_not_fetch(spec.image, "the engine reported no error, yet does not have it")
        # A name that the user already had stays theirs, even when we bring it up to date.
        if before is None or before.id in self._fetched:
            self._fetched[image.id] = _Fetched(name, time.time())
            self._save()
        if not _suits(image, spec.platform):
            raise could_not_fetch(spec.image, f"no match for platform {spec.platform}")
        return image

    async def _fetch(self, name: str, spec: TaskSpec, login: RegistryLogin | None) -> None:
        if spec.image_blob:
            blob = self._site.fetch_blob(spec.image_blob)
            await self._api.transfer("POST", "images/load", {"quiet": True}, blob)
        elif spec.pull == "never":
            raise CouldNotStart(
                f"the image {spec.image} is not on the node, and its pull policy is `never`",
                "Load it there, or change `pull_policy`",
            )
        else:
            query = {"fromImage": name, "platform": spec.platform}
            headers = {"X-Registry-Auth": _credentials(name, login)} if login else {}
            await self._api.transfer("POST", "images/create", query, headers=headers)

    async def _inspect(self, name: str) -> Image | None:
        # Podman gives the health check only on its own route, and there beside the rest of the settings.
        path = route("images", name, "json")
        details = await self._api.find(f"libpod/{path}" if self._api.podman else path)
        if details is None:
            return None
        config = {"Healthcheck": details.get("Healthcheck"), **(details.get("Config") or {})}
        return Image(
            id=_bare(details["Id"]),
            architecture=details.get("Architecture", ""),
            entrypoint=tuple(config.get("Entrypoint") or ()),
            volumes=tuple(sorted({posixpath.normpath(path) for path in config.get("Volumes") or ()})),
            health=_health(config),
        )

    async def _has_name(self, image_id: str, name: str) -> bool:
        image = await self._inspect(name)
        return image is not None and image.id == image_id

    async def _remove(self, image_id: str, name: str) -> None:
        """Takes away only the name that we brought, so an image that the user has tagged stays."""
        if await self._has_name(image_id, name):
            await self._api.delete(route("images", name))
        elif (details := await self._api.find(route("images", image_id, "json"))) and not details["RepoTags"]:
            await self._api.delete(route("images", image_id))

    def _save(self) -> None:
        draft = self._file.with_suffix(".new")
        try:
            draft.parent.mkdir(0o700, parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(self._fetched))
            draft.replace(self._file)
        except OSError as error:
            self._site.warn(f"could not note fetched images in {self._file}: {error.strerror}")


def tagged(name: str) -> str:
    """Asked for a name with no tag, an engine pulls every tag."""
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _bare(image_id: str) -> str:
    return image_id.removeprefix("sha256:")


def _suits(image: Image, platform: str) -> bool:
    parts = platform.lower().removeprefix("linux").strip("/").split("/")
    wanted = parts[1] if parts[0] in ("wasi", "wasip1") and len(parts) > 1 else parts[0]
    return not wanted or image.architecture == _ARCHITECTURES.get(wanted, wanted)


def _credentials(name: str, login: RegistryLogin) -> str:
    first, slash, _ = name.partition("/")
    names_registry = slash and ("." in first or ":" in first or first == "localhost")
    fields = {
        "serveraddress": first if names_registry else "docker.io",
        "username": login.username,
        "password": login.password,
        "identitytoken": login.identity_token,
    }
    return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode()


def _health(config: Json) -> HealthCheck | None:
    check = config.get("Healthcheck") or {}
    match check.get("Test"):
        case ["CMD", *argv] if argv:
            command = tuple(argv)
        case ["CMD-SHELL", *line] if line:
            command = (*(config.get("Shell") or ("/bin/sh", "-c")), *line)
        case _:
            return None

    def seconds(field: str) -> float | None:
        return check.get(field, 0) / 1e9 or None

    return HealthCheck(
        kind="command",
        command=command,
        interval_s=seconds("Interval"),
        timeout_s=seconds("Timeout"),
        retries=check.get("Retries") or None,
        start_period_s=seconds("StartPeriod"),
        start_interval_s=seconds("StartInterval"),
    )
