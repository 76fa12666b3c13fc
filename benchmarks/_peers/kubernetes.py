"""etcd, kube-apiserver and kube-scheduler. No kubelet or controller runs, and pods are sent ready made."""

import os
from typing import Any

import msgspec
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from benchmarks._peers.scheduler import PROGRAMS, Scheduler, each, until

_PODS = "/api/v1/namespaces/default/pods"


class Kubernetes(Scheduler):
    name = "Kubernetes"
    url = "https://127.0.0.1:6443"

    async def start(self, nodes: int) -> None:
        token = os.urandom(16).hex()
        self.http.headers.update({"Authorization": f"Bearer {token}", "Content-Type": "application/json"})
        self._start_api_server(token)
        await until(lambda: self.call("GET", "/api/v1/namespaces/default"), 0.5)
        await each(lambda number: self.call("POST", "/api/v1/nodes", _node(number)), range(nodes))
        self._start_scheduler(token)
        # Until it has placed a pod, the scheduler may still be reading the nodes.
        await self.submit({"warm": 1})
        await self.call("DELETE", f"{_PODS}/warm-0?gracePeriodSeconds=0")

    async def submit(self, services: dict[str, int]) -> None:
        pods = [(service, f"{service}-{n}") for service, count in services.items() for n in range(count)]
        await each(lambda pod: self.call("POST", _PODS, _pod(*pod)), pods[:-1])
        last = (await self.call("POST", _PODS, _pod(*pods[-1])))["metadata"]
        watch = (
            f"watch=true&fieldSelector=metadata.name={last['name']}&resourceVersion={last['resourceVersion']}"
        )
        async with self.http.get(f"{self.url}{_PODS}?{watch}") as changes:
            while not msgspec.json.decode(await changes.content.readline())["object"]["spec"].get("nodeName"):
                pass

        async def none_waits() -> bool:
            return not (await self.call("GET", f"{_PODS}?fieldSelector=spec.nodeName=&limit=1"))["items"]

        if len(pods) > 1:
            await until(none_waits)

    async def count_placed(self) -> int:
        return sum("nodeName" in pod["spec"] for pod in (await self.call("GET", _PODS))["items"])

    def _start_api_server(self, token: str) -> None:
        etcd = "http://127.0.0.1:2379"
        self.spawn(
            "etcd",
            PROGRAMS / "etcd",
            *(f"--data-dir={self.folder / 'etcd'}", "--listen-peer-urls=http://127.0.0.1:2380"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        )
        pem = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        key, tokens = self.write("sa.key", pem.decode()), self.write("tokens", f"{token},a,a,system:masters")
        self.spawn(
            "api",
            PROGRAMS / "kube-apiserver",
            *(f"--etcd-servers={etcd}", f"--cert-dir={self.folder / 'certs'}", f"--token-auth-file={tokens}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--service-cluster-ip-range=10.96.0.0/24", "--authorization-mode=AlwaysAllow"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=lab", "--enable-priority-and-fairness=false"),
            *("--max-requests-inflight=0", "--max-mutating-requests-inflight=0"),
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )

    def _start_scheduler(self, token: str) -> None:
        access = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": {"server": self.url, "insecure-skip-tls-verify": True}}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        }
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "percentageOfNodesToScore": 1,  # It then scores 100 nodes, the fewest that it will.
            "clientConnection": {
                "kubeconfig": str(self.write("access", access)),
                "qps": 10_000,
                "burst": 10_000,
            },
        }
        file = self.write("scheduler.json", config)
        self.spawn("scheduler", PROGRAMS / "kube-scheduler", f"--config={file}", "--secure-port=0")


def _node(number: int) -> dict[str, Any]:
    size = {"cpu": "64", "memory": "256Gi", "pods": "1000"}
    return {"metadata": {"name": f"n{number}"}, "status": {"capacity": size, "allocatable": size}}


def _pod(service: str, name: str) -> dict[str, Any]:
    container = {"name": "web", "image": "web", "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}}}
    return {"metadata": {"name": name, "labels": {"app": service}}, "spec": {"containers": [container]}}
