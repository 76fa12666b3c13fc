"""The connection to the engine: its version, its requests, and its errors in our terms.

aiodocker connects, makes the requests and carries exec streams. Its wrappers for each route are not used,
since they put names into URLs unquoted, decode logs as text, and take a broken stream for a finished one.
All use of its private parts is in this file.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self
from urllib.parse import quote

import aiodocker
import aiohttp
from aiodocker.execs import Exec
from aiodocker.stream import Stream

from orlop.agent.drivers.docker.discovery import Address
from orlop.model.errors import Unavailable

Json = dict[str, Any]
Version = tuple[int, ...]

OLDEST_API = (1, 41)
NEWEST_API = (1, 51)
HELLO_TIMEOUT_S = 20
CALL_TIMEOUT_S = 300
PROGRESS_TIMEOUT_S = 900  # Podman says nothing while it fetches a layer.

_NO_CONNECTION = 900  # aiodocker's status for it.


class Refused(Unavailable):
    """The engine answered with an error. Callers that can tell the task is at fault say so instead."""

    def __init__(self, status: int, reason: str) -> None:
        self.status = status
        self.reason = reason.strip().rstrip(".")
        super().__init__(f"the container engine answered: {self.reason}")


class Api:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.version: Version = OLDEST_API
        self.podman = False
        self.info: Json = {}
        self._client = _make_client(address)

    @classmethod
    async def connect(cls, address: Address) -> Self:
        api = cls(address)
        try:
            await api.greet()
        except BaseException:
            await api.close()
            raise
        return api

    @property
    def is_native(self) -> bool:
        """Whether the engine has this machine's own networks and user ids, with no VM or mapping between."""
        rootless = "name=rootless" in (self.info.get("SecurityOptions") or ())
        in_vm = self.info.get("OperatingSystem") == "Docker Desktop"
        return self.address.socket is not None and not rootless and not in_vm

    async def greet(self) -> None:
        """Agrees on a version, and learns what kind of engine this is."""
        with self.translating():
            async with asyncio.timeout(HELLO_TIMEOUT_S):
                async with self.open("GET", "version", versioned=False) as response:
                    about = json.loads(await response.read())
                self.version = agree_on_version(about)
                self._client.api_version = "v" + ".".join(map(str, self.version))
                self.podman = any("Podman" in part["Name"] for part in about.get("Components") or ())
                if not (info := await self.call("GET", "info")):
                    raise Unavailable("the container engine does not say what it is")
                self.info = info

    async def close(self) -> None:
        await self._client.close()

    async def call(self, method: str, path: str, body: Json | None = None, **query: Any) -> Any:
        data = None if body is None else json.dumps(body)
        with self.translating():
            async with asyncio.timeout(CALL_TIMEOUT_S), self.open(method, path, query, data) as response:
                answer = await response.read()
            # Where there is nothing to say, Docker says nothing and Podman may say OK.
            return json.loads(answer) if answer.startswith((b"{", b"[")) else None

    async def find(self, path: str) -> Json | None:
        """What is at `path`, if anything is."""
        try:
            found: Json = await self.call("GET", path)
        except Refused as error:
            if error.status != 404:
                raise
            return None
        return found

    async def delete(self, path: str, **query: Any) -> bool:
        """False if it was already gone."""
        try:
            await self.call("DELETE", path, **query)
        except Refused as error:
            if error.status != 404:
                raise
            return False
        return True

    async def containers(self, *, stopped_too: bool, **filters: list[str]) -> list[Json]:
        return await self.call("GET", "containers/json", all=stopped_too, filters=filters) or []

    async def transfer(
        self,
        method: str,
        path: str,
        query: Json,
        tar: bytes | AsyncIterator[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """A long request whose answer is lines of progress. Failure can come as one of them."""
        source_failure: Exception | None = None

        async def relay(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
            nonlocal source_failure
            try:
                async for chunk in chunks:
                    yield chunk
            except Exception as error:
                source_failure = error
                raise

        data = tar if tar is None or isinstance(tar, bytes) else relay(tar)
        headers = {"Content-Type": "application/x-tar", **(headers or {})}
        try:
            async with self.open(method, path, query, data, headers) as response:
                while line := await asyncio.wait_for(response.content.readline(), PROGRESS_TIMEOUT_S):
                    if line.startswith(b"{") and (reason := _reported_failure(json.loads(line))):
                        raise Refused(response.status, reason)
        except Unavailable:
            # aiohttp reports a failure of the source as a broken connection, which would blame the engine.
            if source_failure:
                raise source_failure from None
            raise

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        query: Json | None = None,
        data: Any = None,
        headers: Mapping[str, str] | None = None,
        *,
        versioned: bool = True,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A response to read at leisure, with no deadline."""
        if self._client.session.closed:
            raise Unavailable("the connection to the container engine is closed")
        with self.translating():
            response = await self._client._do_query(
                path, method, params=query, data=data, headers=headers, versioned_api=versioned
            )
            async with response:
                yield response

    async def attach(self, exec_id: str, *, tty: bool) -> Stream:
        """Starts a command, and returns its input and output."""
        with self.translating():
            async with asyncio.timeout(CALL_TIMEOUT_S):
                return await Exec(self._client, exec_id, tty).start(detach=False).__aenter__()

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except aiodocker.DockerError as error:
            if error.status == _NO_CONNECTION:
                raise self._unreachable(error.__context__ or error) from error
            raise Refused(error.status, _message_in(error.message)) from error
        except (aiohttp.ClientError, TimeoutError, ConnectionError, json.JSONDecodeError) as error:
            raise self._unreachable(error) from error

    def _unreachable(self, cause: BaseException) -> Unavailable:
        where = f"the container engine at {self.address.url}"
        if isinstance(cause, aiohttp.ClientConnectorError):
            if isinstance(cause.os_error, PermissionError):
                return Unavailable(
                    f"this user may not use {where}",
                    "Add the user to the `docker` group and log in again, or use a rootless engine",
                )
            return Unavailable(
                f"cannot reach {where}: {cause.os_error.strerror or cause.os_error}",
                "Start it, or set DOCKER_HOST to one that runs",
            )
        what = "did not answer in time" if isinstance(cause, TimeoutError) else "broke off its answer"
        return Unavailable(f"{where} {what}", "See whether `docker info` works, and read the engine's log")


def route(kind: str, name: str, action: str = "") -> str:
    """The path to one named thing, whatever the name holds."""
    # Engines decode a path before they resolve its dots, so quoting alone would not confine a name.
    if {"", ".", ".."} & set(name.split("/")):
        raise Refused(400, f"{name!r} is not a valid name")
    return "/".join(filter(None, [kind, quote(name, safe="/:@" if kind == "images" else ""), action]))


def agree_on_version(about: Any) -> Version:
    """The newest version that both sides know. If the engine has dropped all of ours, its oldest."""
    try:
        newest = tuple(map(int, about["ApiVersion"].split(".")))[:2]
        oldest = tuple(map(int, about.get("MinAPIVersion", "1.0").split(".")))[:2]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Unavailable("what answered is not a container engine", "Check DOCKER_HOST") from error
    if newest < OLDEST_API:
        raise Unavailable(
            f"the container engine is too old: its API is {about['ApiVersion']}",
            "Install Docker 20.10 or Podman 4.3, or later",
        )
    return max(oldest, min(newest, NEWEST_API))


def half_close(stream: Stream) -> None:
    """Ends a command's input and leaves its output open, which aiodocker has no call for."""
    connection = stream._resp and stream._resp.connection
    if connection and connection.transport and connection.transport.can_write_eof():
        connection.transport.write_eof()


def end_with_output(stream: Stream) -> None:
    """asyncio would report the end only once all input is sent, and Docker never takes the rest of it."""
    connection = stream._resp and stream._resp.connection
    if connection and connection.transport:
        vars(connection.protocol)["eof_received"] = connection.transport.abort


def _make_client(address: Address) -> aiodocker.Docker:
    if not address.url.startswith(("unix://", "tcp://", "http://", "https://")):
        raise Unavailable(
            f"cannot use the container engine at {address.url}",
            "Run the agent on the engine's machine, with a unix:// or tcp:// address in DOCKER_HOST",
        )
    try:
        if address.context and not address.socket:
            client = aiodocker.Docker(context=address.context)
        else:
            client = aiodocker.Docker(address.url)
    except (aiodocker.DockerError, OSError, ValueError) as error:
        raise Unavailable(
            f"cannot use the container engine at {address.url}: {error}", "Check its TLS settings"
        ) from error
    # Each followed log and each command holds a connection. Under a limit they would hold up all else.
    client.connector._limit = 0
    return client


def _message_in(text: str) -> str:
    """aiodocker unwraps an error only if its content type is exactly application/json."""
    try:
        return str(json.loads(text)["message"])
    except (ValueError, LookupError, TypeError):
        return text


def _reported_failure(line: Json) -> str:
    return str((line.get("errorDetail") or {}).get("message") or line.get("error") or "")
