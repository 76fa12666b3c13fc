"""The real server, over TLS, on its real store."""

import asyncio
import subprocess
import sys

from benchmarks._peers.scheduler import Scheduler, each, until
from orlop.model.spec import AppSpec, Deployment, ServiceSpec, TaskSpec
from orlop.model.views import DeployRequest
from tests.lab.zookeeper import Ensemble

_TASK = TaskSpec(image="web", reservations={"cpu": 0.1, "memory": 64 * 2**20})
_ORLOP = sys.executable, "-m", "orlop"


class Orlop(Scheduler):
    name = "Orlop"
    url = "https://127.0.0.1:7420"
    server_flags: tuple[str, ...] = ()
    _crowd: asyncio.subprocess.Process | None = None
    _has_node = False

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._crowd and self._crowd.returncode is None:
            self._crowd.kill()
            await self._crowd.wait()
        if self._has_node and not error:  # So that its tasks' control groups go too.
            await self.call("DELETE", "/v1/apps/run")
            await until(self._is_empty)
        await super().__aexit__(kind, error, traceback)

    async def start(self, nodes: int) -> None:
        await self._start_server()
        self._crowd = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "benchmarks._agents", self.folder / "server/join.token", str(nodes)),
            stdout=subprocess.PIPE,
        )
        self.stand_ins_pid = self._crowd.pid
        await self._all_connected()

    async def restart(self) -> None:
        """As after `kill -9`. It returns once every agent has its assignment again."""
        server = self.processes.pop()
        server.kill()
        server.wait()
        await self._start_server()
        await self._all_connected()

    async def submit(self, services: dict[str, int]) -> None:
        # The answer to a deploy comes after the commit that places its tasks.
        await each(lambda item: self.deploy(item[0], _TASK, item[1]), services.items())

    async def count_placed(self) -> int:
        return sum(s["replicas"] - s["pending"] for s in await self.call("GET", "/v1/services"))

    async def all_run(self) -> bool:
        return all(s["running"] == s["replicas"] for s in await self.call("GET", "/v1/services"))

    async def start_node(self) -> None:
        await self._start_server()
        join = "--join-file", self.folder / "server/join.token"
        self.spawn(
            "agent",
            *_ORLOP,
            "agent",
            "--dir",
            self.folder / "agent",
            *join,
            "--driver=process",
            "--no-docker",
        )

        async def is_connected() -> bool:
            return any(node["connected"] for node in await self.call("GET", "/v1/nodes"))

        await until(is_connected)
        self._has_node = True

    async def run(self, command: list[str], count: int) -> None:
        await self.deploy("run", TaskSpec(driver="process", command=tuple(command)), count)

    async def deploy(self, name: str, task: TaskSpec, replicas: int) -> None:
        app = AppSpec(name, (ServiceSpec("web", task, replicas=replicas),))
        await self.call("PUT", f"/v1/apps/{name}", DeployRequest(Deployment(app)))

    async def _start_server(self) -> None:
        flags = "--dir", self.folder / "server", "--listen", "127.0.0.1:7420", "--tls", *self.server_flags
        self.spawn("server", *_ORLOP, "server", *flags)

        async def answers() -> object:
            token = (self.folder / "server/admin.token").read_text().strip()
            self.http.headers["Authorization"] = f"Bearer {token}"
            return await self.call("GET", "/v1/cluster")

        await until(answers)

    async def _is_empty(self) -> bool:
        return not await self.call("GET", "/v1/tasks")

    async def _all_connected(self) -> None:
        assert self._crowd and self._crowd.stdout
        async with asyncio.timeout(900):
            assert await self._crowd.stdout.readline(), "the agents have quit"


class OrlopOnZooKeeper(Orlop):
    """One server and one member, which syncs its log. More of either would only share the same cores."""

    name = "Orlop on ZooKeeper"

    async def start(self, nodes: int) -> None:
        ensemble = Ensemble(self.folder).__enter__()
        self.server_flags = "--store", ensemble.url("/orlop")
        self.processes.append(ensemble.members[0].process)
        await super().start(nodes)
