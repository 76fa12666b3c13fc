"""One method for each route, and the few conversations that take more than one."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, Literal

import msgspec

from orlop.client import home
from orlop.client.session import Session
from orlop.client.transport import Transport, path_of
from orlop.model import views
from orlop.model.costs import PoolCost
from orlop.model.errors import CouldNotStart, NoRoom, NotFound, OrlopError, TimedOut, Unavailable
from orlop.model.frameworks import FrameworkTokenRequest, FrameworkView
from orlop.model.hooks import HookSpec, HookView
from orlop.model.overview import ClusterUse, Overview, TaskUse
from orlop.model.scaling import Scaling
from orlop.model.servers import ServerView
from orlop.model.snapshot import Snapshot
from orlop.model.spec import Deployment
from orlop.model.users import Notes, OwnerChange, TokenRequest, TokenView, UserChange, UserView
from orlop.model.views import AppView, Changes, LogLine, RunView, TaskView, Why

_POLL_S = 20.0
FINISHED = ("completed", "failed", "stopped")


class Client:
    def __init__(self, server: str | None = None, token: str | None = None, *, timeout_s: float = 60) -> None:
        is_local = not (server or token) and home.is_local_meant()
        hint = "The local cluster is not running: start it with `orlop local start`." if is_local else ""
        default_server, token = ("", token) if token else home.default_cluster()
        self._http = Transport(server or default_server, token, timeout_s, hint)

    @property
    def url(self) -> str:
        return self._http.target.url

    def cluster(self) -> views.ClusterView:
        return self._http.get(path_of("cluster"), views.ClusterView)

    def snapshot(self) -> Snapshot:
        """Pools, nodes and where work runs, as `orlop simulate` takes them. It holds no secret."""
        return self._http.get(path_of("snapshot"), Snapshot)

    def overview(self, cursor: str = "") -> Overview:
        """Pools, nodes and services. With an earlier answer's cursor, only those that have changed."""
        return self._http.get(path_of("overview"), Overview, {"cursor": cursor})

    def usage(self) -> ClusterUse:
        """What tasks use, summed by node and by service. Agents measure it every ten seconds."""
        return self._http.get(path_of("usage"), ClusterUse)

    def task_usage(
        self, app: str = "", *, service: str = "", node: str = "", sort: str = "cpu", limit: int | None = None
    ) -> list[TaskUse]:
        """The busiest first, by `cpu` or by `memory`."""
        query = {"app": app, "service": service, "node": node, "sort": sort, "limit": limit}
        return self._http.get(path_of("usage", "tasks"), list[TaskUse], query)

    def costs(self) -> list[PoolCost]:
        """For each pool that has a provider, its machines, their price, and how those have changed."""
        return self._http.get(path_of("costs"), list[PoolCost])

    def deploy(
        self,
        deployment: Deployment,
        *,
        remove_orphans: bool = False,
        check: bool = False,
        timeout_s: float | None = None,
    ) -> Changes:
        """Returns once it is stored. With `check`, nodes first show that they could start it."""
        body = views.DeployRequest(deployment, remove_orphans, check)
        return self._http.write(
            "PUT", path_of("apps", deployment.app.name), Changes, body, timeout_s=timeout_s
        )

    def plan(self, deployment: Deployment, *, remove_orphans: bool = False) -> Changes:
        body = views.DeployRequest(deployment, remove_orphans)
        return self._http.write("POST", path_of("apps", deployment.app.name, "plan"), Changes, body)

    def remove(self, app: str, services: Sequence[str] = ()) -> Changes:
        return self._http.write("DELETE", path_of("apps", app), Changes, query={"service": list(services)})

    def scale(self, app: str, replicas: Mapping[str, int]) -> Changes:
        return self._http.write(
            "POST", path_of("apps", app, "scale"), Changes, views.ScaleRequest(dict(replicas))
        )

    def stop(self, app: str, services: Sequence[str] = ()) -> Changes:
        return self._act(app, "stop", services)

    def start(self, app: str, services: Sequence[str] = ()) -> Changes:
        return self._act(app, "start", services)

    def restart(self, app: str, services: Sequence[str] = ()) -> Changes:
        return self._act(app, "restart", services)

    def pause(self, app: str, services: Sequence[str] = ()) -> list[TaskView]:
        """This and the next three also take slots, such as web.2, and return the tasks to watch."""
        return self._freeze(app, "pause", services)

    def unpause(self, app: str, services: Sequence[str] = ()) -> list[TaskView]:
        return self._freeze(app, "unpause", services)

    def suspend(self, app: str, services: Sequence[str] = ()) -> list[TaskView]:
        return self._freeze(app, "suspend", services)

    def resume(self, app: str, services: Sequence[str] = ()) -> list[TaskView]:
        return self._freeze(app, "resume", services)

    def rollback(self, app: str, service: str, revision: int | None = None) -> Changes:
        path = path_of("apps", app, "services", service, "rollback")
        return self._http.write("POST", path, Changes, views.RollbackRequest(revision))

    def watch(self, app: str, *, timeout_s: float | None = None) -> Iterator[AppView]:
        """The app now, and after each change. It rides out a server's restart, and raises `TimedOut`."""
        query: dict[str, object] = {}
        for wait_s in _turns(timeout_s):
            try:
                view = self._http.get(path_of("apps", app), AppView, query | {"wait": wait_s}, wait_s)
            except NotFound:
                view = AppView(app, 0, [])
                time.sleep(0.2 if query.get("after") == 0 else 0)
            except Unavailable:
                time.sleep(0.2)
                continue
            query["after"] = view.version
            yield view
        self.cluster()  # If it is the server that has gone, say that.
        raise TimedOut(f"timed out after {timeout_s:g} s")

    def services(self, app: str = "") -> list[views.ServiceView]:
        return self._http.get(path_of("services"), list[views.ServiceView], {"app": app})

    def service(self, app: str, service: str) -> views.ServiceDetail:
        return self._http.get(path_of("apps", app, "services", service), views.ServiceDetail)

    def tasks(
        self,
        app: str = "",
        services: Sequence[str] = (),
        *,
        node: str = "",
        past: bool = False,
        limit: int | None = None,
    ) -> list[TaskView]:
        query = {"app": app, "service": list(services), "node": node, "all": past, "limit": limit}
        return self._http.get(path_of("tasks"), list[TaskView], query)

    def task(self, task_id: str) -> TaskView:
        return self._http.get(path_of("tasks", task_id), TaskView)

    def why_service(self, app: str, service: str) -> Why:
        return self._http.get(path_of("apps", app, "services", service, "why"), Why)

    def why_task(self, task_id: str) -> Why:
        return self._http.get(path_of("tasks", task_id, "why"), Why)

    def why_node(self, node: str) -> Why:
        return self._http.get(path_of("nodes", node, "why"), Why)

    def events(
        self,
        app: str = "",
        *,
        service: str = "",
        node: str = "",
        after: str = "",
        limit: int | None = None,
        wait_s: float = 0,
    ) -> list[views.EventView]:
        query = {"app": app, "service": service, "node": node, "after": after, "limit": limit, "wait": wait_s}
        return self._http.get(path_of("events"), list[views.EventView], query, wait_s)

    def logs(
        self,
        app: str,
        services: Sequence[str] = (),
        *,
        task: str = "",
        follow: bool = False,
        tail: int | None = None,
        since: float | None = None,
    ) -> Iterator[LogLine]:
        query = {"service": list(services), "task": task, "follow": follow, "tail": tail, "since": since}
        with self._http.open("GET", path_of("apps", app, "logs"), query) as response:
            rest = b""
            while data := response.read1(2**16):
                *lines, rest = (rest + data).split(b"\n")
                yield from (self._http.decode(line, LogLine) for line in lines)

    @contextmanager
    def execute(self, task_id: str, command: Sequence[str], **options: Any) -> Iterator[Session]:
        """The options are tty, stdin, user, working_dir, environment and size (rows and columns)."""
        body = msgspec.json.encode(views.ExecRequest(tuple(command), **options))
        with self._http.open("POST", path_of("tasks", task_id, "exec"), body=body) as response:
            session = Session(self._http, response)
            try:
                yield session
            finally:
                session.end()

    def run(self, deployment: Deployment, *, queue: bool = False, timeout_s: float = 300) -> TaskView:
        """Starts the deployment's one job, and returns once it has started, or at once if it is queued.

        It raises `NoRoom`, `CouldNotStart` or `TimedOut`, and then leaves nothing behind.
        """
        if queue:
            return self._run_view(deployment.app.name, self._begin_run(deployment, queue=True)).task
        with self.running(deployment, timeout_s=timeout_s) as task:
            return task

    @contextmanager
    def running(self, deployment: Deployment, *, timeout_s: float = 300) -> Iterator[TaskView]:
        """As `run`, but the task is removed if the block fails or this process dies in it.

        A block that lasts more than a few seconds must spend them in `wait`, which shows that it is alive.
        """
        app, name = deployment.app.name, self._begin_run(deployment, queue=False)
        try:
            yield self._until_started(app, name, timeout_s)
            self._http.write("POST", path_of("apps", app, "runs", name, "keep"), dict[str, Any])
        except BaseException:
            with suppress(OrlopError):  # If this fails too, the server removes it when its lease ends.
                self.remove(app, [name])
                next(v for v in self.watch(app, timeout_s=20) if all(s.name != name for s in v.services))
            raise

    def wait(self, task: TaskView, *, timeout_s: float | None = None) -> TaskView:
        """Returns a one-off task once it has finished. One that is preempted is followed to its successor."""
        for view in self._follow_run(task.app, task.service, timeout_s):
            if view.task.state in FINISHED:
                return view.task
        raise TimedOut(f"timed out after {timeout_s:g} s, waiting for task {task.id} to finish")

    def nodes(self) -> list[views.NodeView]:
        return self._http.get(path_of("nodes"), list[views.NodeView])

    def change_node(self, node: str, **change: Any) -> None:
        """The changes are availability, stop_pinned, labels (None removes one), reserved_for and pool."""
        self._do("PATCH", path_of("nodes", node), views.NodeChange(**change))

    def drain_status(self, node: str) -> views.DrainView:
        return self._http.get(path_of("nodes", node, "drain"), views.DrainView)

    def remove_node(self, node: str) -> None:
        self._do("DELETE", path_of("nodes", node))

    def remove_strangers(self, node: str) -> None:
        self._do("DELETE", path_of("nodes", node, "strangers"))

    def join_token(
        self, pool: str = "default", role: Literal["", "manager", "worker"] = "", ttl_s: float = 86400
    ) -> str:
        body = views.JoinTokenRequest(pool, role, ttl_s)
        return self._http.write("POST", path_of("join-tokens"), views.NewToken, body).token

    def pools(self) -> list[views.PoolView]:
        return self._http.get(path_of("pools"), list[views.PoolView])

    def create_pool(self, pool: str, **settings: Any) -> None:
        """Takes strategy, overcommit, exclusive, default_reservation, ceiling and allow_privileged."""
        self._do("POST", path_of("pools", pool), views.PoolChange(**settings))

    def change_pool(self, pool: str, **settings: Any) -> None:
        self._do("PATCH", path_of("pools", pool), views.PoolChange(**settings))

    def scaling(self, pool: str) -> Scaling | None:
        return self._http.get(path_of("pools", pool, "scaling"), Scaling | None)  # type: ignore[arg-type]

    def why_pool(self, pool: str) -> Why:
        return self._http.get(path_of("pools", pool, "why"), Why)

    def rebalance(
        self, *, pool: str = "", app: str = "", labels: Mapping[str, str] | None = None, dry_run: bool = False
    ) -> list[views.MoveView]:
        """Returns the moves once they are stored. They are then made within each service's budget."""
        body = views.RebalanceRequest(pool, app, dict(labels or {}), dry_run)
        return self._http.write("POST", path_of("rebalance"), list[views.MoveView], body)

    def remove_pool(self, pool: str) -> None:
        self._do("DELETE", path_of("pools", pool))

    def network(self) -> views.NetworkView:
        return self._http.get(path_of("network"), views.NetworkView)

    def change_network(self, **settings: Any) -> None:
        """The settings are mode, range, node_prefix, port, mtu, allow_public and publish_on."""
        self._do("PATCH", path_of("network"), views.NetworkChange(**settings))

    def discovery_token(self, ttl_s: float = 0) -> str:
        body = views.DiscoveryTokenRequest(ttl_s)
        return self._http.write("POST", path_of("discovery-tokens"), views.NewToken, body).token

    def doctor(self, nodes: Sequence[str] = ()) -> list[views.Diagnosis]:
        return self._http.get(path_of("doctor"), list[views.Diagnosis], {"node": list(nodes)})

    def me(self) -> UserView:
        return self._http.get(path_of("me"), UserView)

    def users(self) -> list[UserView]:
        return self._http.get(path_of("users"), list[UserView])

    def create_user(self, user: str, **settings: Any) -> None:
        """The settings are role, pools and quota."""
        self._do("POST", path_of("users", user), UserChange(**settings))

    def change_user(self, user: str, **settings: Any) -> list[str]:
        """Returns warnings of what runs on although the user could no longer deploy it."""
        return self._http.write("PATCH", path_of("users", user), Notes, UserChange(**settings)).notes

    def remove_user(self, user: str) -> None:
        self._do("DELETE", path_of("users", user))

    def give_app(self, app: str, user: str) -> list[str]:
        """Returns warnings, as `change_user` does."""
        return self._http.write("PUT", path_of("apps", app, "owner"), Notes, OwnerChange(user)).notes

    def tokens(self) -> list[TokenView]:
        return self._http.get(path_of("tokens"), list[TokenView])

    def create_token(self, user: str, *, ttl_s: float = 90 * 86400, note: str = "") -> str:
        body = TokenRequest(ttl_s, note)
        return self._http.write("POST", path_of("users", user, "tokens"), views.NewToken, body).token

    def sign_in_code(self) -> str:
        """Signs a browser in, once, at the server's `/#sign-in=CODE`."""
        return self._http.write("POST", path_of("sign-ins"), views.NewToken).token

    def revoke_token(self, token_id: str) -> None:
        self._do("DELETE", path_of("tokens", token_id))

    def frameworks(self) -> list[FrameworkView]:
        return self._http.get(path_of("frameworks"), list[FrameworkView])

    def remove_framework(self, framework_id: str) -> None:
        self._do("DELETE", path_of("frameworks", framework_id))

    def framework_token(self, user: str, *, ttl_s: float = 0) -> str:
        """With it, Mesos frameworks run tasks as the user. A `ttl_s` of 0 is for ever."""
        body = FrameworkTokenRequest(user, ttl_s)
        return self._http.write("POST", path_of("framework-tokens"), views.NewToken, body).token

    def hooks(self) -> list[HookView]:
        return self._http.get(path_of("hooks"), list[HookView])

    def set_hook(self, hook: str, **spec: Any) -> None:
        """Takes command, url or python, and order, timeout_s, after_start, apps, pools, drivers, settings
        and headers."""
        self._do("PUT", path_of("hooks", hook), HookSpec(**spec))

    def remove_hook(self, hook: str, *, force: bool = False) -> int:
        """Returns how many tasks still owe it a destroy call. It lingers until it has had those."""
        return self._http.write("DELETE", path_of("hooks", hook), dict[str, int], query={"force": force})[
            "tasks"
        ]

    def skip_hook(self, task_id: str) -> None:
        self._do("POST", path_of("tasks", task_id, "skip-hook"))

    def volumes(self) -> list[views.VolumeView]:
        return self._http.get(path_of("volumes"), list[views.VolumeView])

    def export_volume(self, volume: str, *, node: str = "") -> Iterator[bytes]:
        with self._http.open("GET", path_of("volumes", volume, "data"), {"node": node}) as response:
            while data := response.read1(2**18):
                yield data

    def import_volume(self, volume: str, node: str, tar: Iterable[bytes], *, driver: str = "") -> None:
        with self._http.open(
            "PUT", path_of("volumes", volume, "data"), {"node": node, "driver": driver}, tar
        ):
            pass

    def forget_volume(self, volume: str, *, node: str = "") -> None:
        self._http.write("POST", path_of("volumes", volume, "forget"), dict[str, Any], query={"node": node})

    def remove_volume(self, volume: str, *, node: str = "") -> None:
        self._http.write("DELETE", path_of("volumes", volume), dict[str, Any], query={"node": node})

    def has_blob(self, digest: str) -> bool:
        return self._http.get(path_of("blobs", digest), dict[str, bool])["present"]

    def put_blob(self, digest: str, file: IO[bytes]) -> None:
        """Uploads the whole file, whose SHA-256 is `digest`."""
        self._http.upload(path_of("blobs", digest), file)

    def servers(self) -> list[ServerView]:
        return self._http.get(path_of("servers"), list[ServerView])

    def remove_server(self, address: str) -> None:
        self._do("DELETE", path_of("servers", address))

    def backup(self, *, keys: bool = True) -> Generator[bytes, None, None]:
        """The file that `orlop restore` takes."""
        with self._http.open("GET", path_of("backup"), {"no_keys": not keys}) as response:
            while data := response.read1(2**18):
                yield data

    def _do(self, method: str, path: str, body: object = None) -> None:
        self._http.write(method, path, dict[str, Any], body)

    def _act(self, app: str, action: str, services: Sequence[str]) -> Changes:
        return self._http.write(
            "POST", path_of("apps", app, action), Changes, views.ServicesRequest(tuple(services))
        )

    def _freeze(self, app: str, action: str, services: Sequence[str]) -> list[TaskView]:
        body = views.ServicesRequest(tuple(services))
        return self._http.write("POST", path_of("apps", app, action), list[TaskView], body)

    def _begin_run(self, deployment: Deployment, *, queue: bool) -> str:
        path = path_of("apps", deployment.app.name, "runs")
        (name,) = self._http.write("POST", path, Changes, views.RunRequest(deployment, queue)).services
        return name

    def _run_view(self, app: str, name: str, after: int | None = None, wait_s: float = 0) -> RunView:
        return self._http.get(
            path_of("apps", app, "runs", name), RunView, {"after": after, "wait": wait_s}, wait_s
        )

    def _follow_run(self, app: str, name: str, timeout_s: float | None) -> Iterator[RunView]:
        after = None
        for wait_s in _turns(timeout_s):
            try:
                view = self._run_view(app, name, after, wait_s)
            except Unavailable:
                time.sleep(0.2)
            else:
                after = view.version
                yield view

    def _until_started(self, app: str, name: str, timeout_s: float) -> TaskView:
        state = "pending"
        for view in self._follow_run(app, name, timeout_s):
            task, state = view.task, view.task.state
            if view.no_room:
                raise NoRoom(
                    f"no room: {view.no_room}", "Ask for less, add a node, or wait your turn with --queue."
                )
            if task.failure == "start":
                raise CouldNotStart(f"could not start on {task.node}: {task.message.partition('start: ')[2]}")
            if task.state in ("running", *FINISHED):
                return task
        raise TimedOut(
            f"timed out after {timeout_s:g} s, with the task still {state}", "Allow longer with --timeout."
        )


def _turns(timeout_s: float | None) -> Iterator[float]:
    """How long each request of a long wait may take. There is always at least one."""
    deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
    while True:
        yield round(max(0, min(_POLL_S, deadline - time.monotonic())), 3)
        if time.monotonic() >= deadline:
            return
