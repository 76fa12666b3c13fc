"""A Nomad server with Raft on disk. Its nodes are registered over RPC, and need send no heartbeats."""

import asyncio
import subprocess
import uuid
from pathlib import Path
from typing import Any

import msgspec

from benchmarks._peers.scheduler import PROGRAMS, Scheduler, each, until

_CGROUPS = Path("/sys/fs/cgroup")
_COMMON = {
    "disable_update_check": True,
    "log_level": "warn",
    "bind_addr": "127.0.0.1",
    "advertise": dict.fromkeys(("http", "rpc", "serf"), "127.0.0.1"),
    "consul": dict.fromkeys(("auto_advertise", "server_auto_join", "client_auto_join"), False),
    "limits": {"http_max_conns_per_client": 0, "rpc_max_conns_per_client": 0},
    "server": {
        "enabled": True,
        "bootstrap_expect": 1,
        "min_heartbeat_ttl": "1h",
        "heartbeat_grace": "1h",
        "default_scheduler_config": {"scheduler_algorithm": "spread"},
    },
}
_CLIENT = {
    "plugin": {"raw_exec": {"config": {"enabled": True}}},
    "client": {
        "enabled": True,
        "network_interface": "lo",
        "cpu_total_compute": 1_000_000,
        "memory_total_mb": 1_000_000,
        "gc_max_allocs": 5000,
        "options": {
            "driver.allowlist": "raw_exec",
            "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault",
        },
    },
}


class Nomad(Scheduler):
    name = "Nomad"
    url = "http://127.0.0.1:4646"

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Each task has a folder for secrets mounted, which would outlast its processes.
        mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
        if ours := [mount for mount in mounts if mount.startswith(f"{self.folder}/")]:
            subprocess.run(["umount", "--lazy", *ours], check=True)
        tasks = [path.name for path in self.folder.glob("data/alloc/*")]
        await super().__aexit__(kind, error, traceback)
        for task in tasks:  # So would its control groups.
            for group in (*_CGROUPS.glob(f"*/nomad/{task}.*"), *_CGROUPS.glob(f"nomad.slice/*/{task}.*")):
                group.rmdir()

    async def start(self, nodes: int) -> None:
        await self._start_agent(_COMMON)
        # Nomad refuses nodes for a moment after it has begun to lead.
        await until(lambda: _register(range(1)))
        await each(_register, (range(first, nodes, 16) for first in range(1, 17)))
        assert len(await self.call("GET", "/v1/nodes")) == nodes

    async def submit(self, services: dict[str, int]) -> None:
        await each(lambda item: self._register_job(item[0], ["/bin/true"], item[1]), services.items())
        # Listing every job is dear, so that is left until the last one sent has been placed.
        last, index = list(services)[-1], 0
        while True:
            summary = await self.call("GET", f"/v1/job/{last}/summary?index={index}")
            if summary["Summary"]["web"]["Starting"] >= services[last]:
                break
            index = summary["ModifyIndex"]

        async def are_all_placed() -> bool:
            return await self.count_placed() >= sum(services.values())

        if len(services) > 1:
            await until(are_all_placed)

    async def count_placed(self) -> int:
        return sum(
            job["JobSummary"]["Summary"]["web"]["Starting"] for job in await self.call("GET", "/v1/jobs")
        )

    async def start_node(self) -> None:
        await self._start_agent(_COMMON | _CLIENT)

        async def is_ready() -> bool:
            nodes = await self.call("GET", "/v1/nodes")
            return any(
                n["Status"] == "ready" and n["Drivers"].get("raw_exec", {}).get("Healthy") for n in nodes
            )

        await until(is_ready)

    async def run(self, command: list[str], count: int) -> None:
        await self._register_job("run", command, count)

    async def _start_agent(self, config: dict[str, Any]) -> None:
        file = self.write("nomad.json", config)
        self.spawn(
            "nomad", PROGRAMS / "nomad", "agent", f"-config={file}", f"-data-dir={self.folder / 'data'}"
        )
        await until(lambda: self.call("GET", "/v1/operator/scheduler/configuration"))

    async def _register_job(self, name: str, command: list[str], count: int) -> None:
        task = {
            "Name": "web",
            "Driver": "raw_exec",
            "Config": {"command": command[0], "args": command[1:]},
            "Resources": {"CPU": 100, "MemoryMB": 64},
            "LogConfig": {"Disabled": True, "MaxFiles": 1, "MaxFileSizeMB": 1},
        }
        # With no deployment to track, a job costs Nomad less.
        group = {"Name": "web", "Count": count, "Tasks": [task], "Update": {"MaxParallel": 0}}
        group["EphemeralDisk"] = {"SizeMB": 10}
        await self.call("PUT", "/v1/jobs", {"Job": {"ID": name, "Datacenters": ["*"], "TaskGroups": [group]}})


async def _register(numbers: range) -> bool:
    reader, writer = await asyncio.open_connection("127.0.0.1", 4647)
    writer.write(b"\x01")
    for number in numbers:
        head = {"ServiceMethod": "Node.Register", "Seq": number}
        writer.write(
            msgspec.msgpack.encode(head) + msgspec.msgpack.encode({"Region": "global", "Node": _node(number)})
        )
        async with asyncio.timeout(5):
            await reader.readuntil(b"SchedulingEligibility")  # Each answer but a refusal has this field once.
    writer.close()
    return True


def _node(number: int) -> dict[str, Any]:
    return {
        "ID": str(uuid.uuid4()),
        "SecretID": str(uuid.uuid4()),
        "Name": f"n{number}",
        "Datacenter": "dc1",
        "NodePool": "default",
        "Status": "ready",
        "SchedulingEligibility": "eligible",
        "Attributes": {"kernel.name": "linux", "nomad.version": "1.11.3", "driver.raw_exec": "1"},
        "Drivers": {"raw_exec": {"Detected": True, "Healthy": True}},
        "NodeResources": {
            "Cpu": {"CpuShares": 64_000, "TotalCpuCores": 64, "ReservableCpuCores": list(range(64))},
            "Memory": {"MemoryMB": 256 * 1024},
            "Disk": {"DiskMB": 1_000_000},
            "Networks": [{"Mode": "host"}],
        },
    }
