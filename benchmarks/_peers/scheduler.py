"""What every scheduler in the comparison can do, and the processes that it is made of."""

import asyncio
import os
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import aiohttp
import msgspec
import psutil

PROGRAMS = Path(os.environ.get("ORLOP_PEERS", Path(__file__).parents[2] / ".tools/peers/bin"))

_AT_ONCE = 32


class Scheduler(ABC):
    """Each task reserves a tenth of a core and 64 MiB, on nodes of 64 cores and 256 GiB."""

    name: str
    url: str
    stand_ins_pid = 0  # Not part of the scheduler.

    async def __aenter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory(prefix="orlop-bench-")
        self.folder = Path(self._scratch.name)
        self.processes: list[subprocess.Popen[bytes]] = []
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=False), timeout=aiohttp.ClientTimeout(total=900)
        )
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.http.close()
        family = self.family()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, 10)
        for log in self.folder.glob("*.log") if error else ():
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-2000:]}")
        self._scratch.cleanup()

    @abstractmethod
    async def start(self, nodes: int) -> None:
        """Returns once it is ready to place work on so many nodes."""

    @abstractmethod
    async def submit(self, services: dict[str, int]) -> None:
        """Sends each service, with its number of tasks, and returns once all are durably placed."""

    @abstractmethod
    async def count_placed(self) -> int:
        """Asked afterwards, to show that `submit` did not return early."""

    def spawn(self, name: str, *argv: object) -> subprocess.Popen[bytes]:
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(list(map(str, argv)), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.processes.append(process)
        return process

    def write(self, name: str, content: object) -> Path:
        path = self.folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else msgspec.json.encode(content))
        return path

    def family(self) -> list[psutil.Process]:
        """All that descends from this process, which adopts the orphans, such as Orlop's keeper."""
        return [each for each in psutil.Process().children(recursive=True) if each.pid != self.stand_ins_pid]

    async def call(self, method: str, path: str, body: object = None) -> Any:
        data = None if body is None else msgspec.json.encode(body)
        async with self.http.request(method, self.url + path, data=data) as response:
            answer = await response.read()
            if response.status >= 300:
                raise aiohttp.ClientError(f"{self.name}: {method} {path}: {response.status} {answer[:300]!r}")
            return msgspec.json.decode(answer)


def cpu_s(processes: Iterable[psutil.Process]) -> float:
    return sum(_unless_gone(lambda p: sum(p.cpu_times()[:2]), process) for process in processes)


def pss_mib(processes: Iterable[psutil.Process]) -> float:
    return sum(_unless_gone(lambda p: p.memory_full_info().pss, process) for process in processes) / 2**20


def _unless_gone(measure: Callable[[psutil.Process], float], process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        return measure(process)
    return 0


async def each(work: Callable[[Any], Awaitable[object]], items: Iterable[Any]) -> None:
    waiting = iter(items)

    async def worker() -> None:
        for item in waiting:
            await work(item)

    await asyncio.gather(*(worker() for _ in range(_AT_ONCE)))


async def until(condition: Callable[[], Awaitable[object]], interval_s: float = 0.05) -> None:
    async with asyncio.timeout(300):
        while True:
            with suppress(aiohttp.ClientError, OSError):
                if await condition():
                    return
            await asyncio.sleep(interval_s)
