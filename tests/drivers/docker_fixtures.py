"""Base classes for tests of the docker driver. They all share one lab."""

import asyncio
import json
import re
from dataclasses import dataclass

import aiohttp
import pytest
from aiohttp import web

from orlop.agent.drivers.docker import DockerDriver
from orlop.model.spec import TaskSpec
from tests.drivers.contract import DriverFixtures, unique
from tests.support import until

SERVE = "exec httpd -f -p 80 -h /www"


def container_of(host, launch):
    [container] = host.docker("ps", "-aq", "--no-trunc", "-f", f"label=orlop.task={launch.task_id}").split()
    return container


def leftovers(host, site):
    """Every container, volume and network that bears the site's marks."""
    owned = f"label=orlop.owner={site.owner}"
    return [
        *host.docker("ps", "-aq", "-f", owned).split(),
        *host.docker("ps", "-aq", "-f", f"label=orlop.helper={site.owner}").split(),
        *host.docker("volume", "ls", "-q", "-f", owned).split(),
        *host.docker("network", "ls", "-q", "-f", owned).split(),
    ]


async def eventually(condition, what):
    """As `until`, while the event loop runs on."""
    return await asyncio.to_thread(until, condition, what)


@dataclass
class Request:
    line: str  # The method and the path, without the version.
    version: str
    query: dict
    body: object


class Proxy:
    """Stands before a real engine, notes each request, and lets a test step in.

    `hooks` maps a pattern for a request's line to an async function of the Request. If that returns a
    response, the engine never hears of the request. `edits` maps one to a function that changes the answer.
    """

    def __init__(self, host):
        self.socket = host.directory / unique("proxy")
        self.url = f"unix://{self.socket}"
        self.requests = []
        self.hooks = {}
        self.edits = {}
        self._engine = host.socket

    async def __aenter__(self):
        self._client = aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(self._engine), limit=0))
        self._runner = web.ServerRunner(
            web.Server(self._relay, handler_cancellation=True), shutdown_timeout=1
        )
        await self._runner.setup()
        await web.UnixSite(self._runner, self.socket).start()
        return self

    async def __aexit__(self, *failure):
        await self._runner.cleanup()
        await self._client.close()

    def seen(self, pattern):
        return [request for request in self.requests if re.fullmatch(pattern, request.line)]

    def hold(self, pattern):
        """Holds up such requests until the returned event is set."""
        gate = asyncio.Event()

        async def hook(request):
            await gate.wait()

        self.hooks[pattern] = hook
        return gate

    def answer(self, pattern, *lines, status=200):
        async def hook(request):
            return web.Response(status=status, text="".join(f"{json.dumps(line)}\n" for line in lines))

        self.hooks[pattern] = hook

    async def _relay(self, incoming):
        version, path = re.fullmatch(r"(?:/v([\d.]+))?(/.*)", incoming.raw_path).groups("")
        data = await incoming.content.read()
        body = json.loads(data) if data.startswith(b"{") else data
        request = Request(f"{incoming.method} {path.partition('?')[0]}", version, dict(incoming.query), body)
        self.requests.append(request)
        for hook in self._matching(self.hooks, request):
            if (response := await hook(request)) is not None:
                return response
        headers = {
            key: value for key, value in incoming.headers.items() if key.startswith(("X-", "Content-T"))
        }
        # With no version in the path the engine speaks its newest, whatever we have claimed for it.
        url = f"http://engine{path}"
        async with self._client.request(incoming.method, url, data=data or None, headers=headers) as answer:
            for edit in self._matching(self.edits, request):
                return web.json_response(edit(await answer.json()), status=answer.status)
            response = web.StreamResponse(status=answer.status)
            await response.prepare(incoming)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
            return response

    @staticmethod
    def _matching(table, request):
        return [action for pattern, action in table.items() if re.fullmatch(pattern, request.line)]


@pytest.mark.docker
class OnDocker(DriverFixtures):
    @pytest.fixture
    def lab(self, engine_lab):
        return engine_lab

    @pytest.fixture
    def host(self, lab):
        return lab.hosts[0]

    @pytest.fixture
    def make_driver(self, host):
        return lambda site: DockerDriver(site, host.docker_host)

    @pytest.fixture
    def base_spec(self, lab):
        # Most tests need no network, and joining one is the slowest part of a start.
        return TaskSpec(image=lab.image, network_mode="none")


class OnBothEngines(OnDocker):
    @pytest.fixture(params=["docker", "podman"])
    def host(self, request, lab):
        return next(host for host in lab.hosts if host.engine == request.param)


class ThroughProxy(OnDocker):
    @pytest.fixture
    async def proxy(self, host):
        async with Proxy(host) as proxy:
            yield proxy

    @pytest.fixture
    def make_driver(self, proxy):
        return lambda site: DockerDriver(site, proxy.url)
