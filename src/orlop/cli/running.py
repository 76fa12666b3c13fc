"""`orlop run` and `orlop wait`."""

import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import click

from orlop.cli.listing import is_task_id
from orlop.cli.local import client_for_deploy
from orlop.cli.one_off import Overrides, one_off
from orlop.cli.options import AMOUNT, SECONDS, SIZE, app_option, project_name
from orlop.cli.output import json_option, say, show, show_json
from orlop.cli.preparing import complete
from orlop.cli.project import ProjectOptions, project_options
from orlop.client import Client, CouldNotStart, Invalid, NotFound, OrlopError, Unavailable
from orlop.client.api import FINISHED
from orlop.model.validation import check_deployment
from orlop.model.views import TaskView

_PAST_TIME_LIMIT = 124  # As timeout(1) has it.


@click.command(context_settings={"allow_interspersed_args": False})
@project_options
@click.argument("what", metavar="SERVICE|IMAGE")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@click.option("-d", "--detach", is_flag=True, help="Print its id and address once it has started.")
@click.option("--queue", is_flag=True, help="Print its id at once, and let it wait for room.")
@click.option("--rm", "remove", is_flag=True, help="Remove it, logs and all, when it has finished.")
@click.option(
    "--timeout", "timeout_s", type=SECONDS, default=300, show_default=True, help="The wait for its start."
)
@click.option("--time-limit", type=SECONDS, help="Stop it after it has run this long.")
@click.option(
    "--driver",
    type=click.Choice(["docker", "process"]),
    help="With `process`, all the arguments are the command.",
)
@click.option("--cpus", type=AMOUNT, help="Cores to reserve.")
@click.option("-m", "--memory", type=SIZE, help="Memory to reserve, which is also its limit.")
@click.option("--gpus", type=AMOUNT, help="Whole GPUs, or a share of one such as 0.25.")
@click.option("--resource", metavar="NAME=AMOUNT", multiple=True, help="Any other resource to reserve.")
@click.option("--constraint", multiple=True, help="Such as 'node.labels.disk == nvme'.")
@click.option("--pool", multiple=True, help="A pool that it may use.")
@click.option("--strategy", help="In place of the pool's.")
@click.option("--priority", type=int, help="It may preempt work of a lower one.")
@click.option(
    "--publish", metavar="[NODE_PORT:]PORT[/udp]", multiple=True, help="A port to open on its node."
)
@click.option("-e", "--env", metavar="NAME[=VALUE]", multiple=True, help="A variable.")
@click.option("-u", "--user", help="The user to run as.")
@click.option("-w", "--workdir", help="The folder to start in.")
@click.option("--entrypoint", help="In place of the image's.")
@click.option("--hostname", help="The container's host name.")
@click.option("--dns", multiple=True, help="A DNS server for the container.")
@json_option
def run(
    project: ProjectOptions,
    what: str,
    command: tuple[str, ...],
    detach: bool,
    queue: bool,
    remove: bool,
    timeout_s: float,
    as_json: bool,
    **overrides: Any,
) -> None:
    """Run one task, print its output, and pass on its exit code.

    The first argument is a service of the project, if it has one of that name, and otherwise an image.
    If the task cannot start, or this command is ended first, nothing is left behind.
    """
    if remove and (detach or queue):
        raise Invalid("--rm needs this command to stay, so it cannot go with --detach or --queue")
    translation = one_off(project, what, command, Overrides(**overrides))
    client = client_for_deploy()
    deployment = complete(client, translation, upload=True)
    check_deployment(deployment)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if detach or queue:
        task = client.run(deployment, queue=queue, timeout_s=timeout_s)
        show_json(task) if as_json else show(f"{task.id} {task.address or ''}".rstrip())
        return
    with client.running(deployment, timeout_s=timeout_s) as task:
        if task.address:
            say(f"Task {task.id} is at {task.address}")
        task = _attach(client, task)
    if remove:
        client.remove(task.app, [task.service])
    sys.exit(_exit_code(task))


def _attach(client: Client, task: TaskView) -> TaskView:
    # The wait has a thread to itself, so that a slow reader of the output cannot pass for a caller that died.
    outcome: list[TaskView | OrlopError] = []

    def wait_for_it() -> None:
        try:
            outcome.append(client.wait(task))
        except OrlopError as error:
            outcome.append(error)

    waiter = threading.Thread(target=wait_for_it, daemon=True)
    waiter.start()
    _copy_output(client, task)
    waiter.join()
    if isinstance(outcome[0], OrlopError):
        raise outcome[0]
    return outcome[0]


def _copy_output(client: Client, task: TaskView) -> None:
    reached = 0.0
    while True:
        seen = reached
        with suppress(Unavailable):  # The server may restart, and the task is none the worse for it.
            for line in client.logs(task.app, [task.service], follow=True, since=seen or None):
                if line.stream == "notice":
                    say(f"warning: {line.text.rstrip()}")
                elif line.time > seen:
                    reached = line.time
                    click.echo(line.text, nl=False, err=line.stream == "stderr", color=True)
            return
        time.sleep(0.5)


def _exit_code(task: TaskView) -> int:
    if task.failure == "start":
        raise CouldNotStart(f"{task.service}: {task.message}")
    if task.exit_code is None:
        say(f"{task.service}: {task.message or task.state}")
        return _PAST_TIME_LIMIT if task.failure == "time-limit" else 1
    return task.exit_code


@click.command()
@app_option(required=False)
@click.argument("subject", metavar="TASK|SERVICE")
@click.option("--timeout", "timeout_s", type=SECONDS, help="How long to wait. By default, for ever.")
def wait(app: str, subject: str, timeout_s: float | None) -> None:
    """Wait for a task to finish, or for all of a job's, then print the exit code and exit with it."""
    client = Client()
    if is_task_id(subject):
        task = client.task(subject)
        app, service = task.app, task.service
    else:
        app, service = app or project_name(), subject
    for view in client.watch(app, timeout_s=timeout_s):
        tasks = client.tasks(app, [service], past=service != subject)
        # A task that was preempted has a successor, and that is then the one to wait for.
        tasks = [task for task in tasks if task.id == subject] or [
            task for task in tasks if task.slot or task.node
        ]
        wanted = next((s.replicas for s in view.services if s.name == subject), 1)
        if len(tasks) >= wanted and all(task.state in FINISHED for task in tasks):
            if not tasks:
                raise NotFound(f"{service} has no run to wait for")
            code = next(filter(None, map(_exit_code, tasks)), 0)
            show(str(code))
            sys.exit(code)
