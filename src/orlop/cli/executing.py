"""`orlop exec`."""

import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from orlop.cli.listing import is_task_id
from orlop.cli.options import app_option, pairs, project_name
from orlop.client import Client, NotFound
from orlop.client.session import Session


@click.command("exec", context_settings={"allow_interspersed_args": False})
@app_option(required=False)
@click.argument("subject", metavar="SERVICE|TASK")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--index", "slot", type=int, help="Which of the service's slots. By default, the first that runs."
)
@click.option("--node", default="", help="The service's task on this node.")
@click.option("-T", "--no-tty", is_flag=True, help="Give it no terminal, even if this is one.")
@click.option(
    "-i", "-t", "--interactive", "--tty", "habit", is_flag=True, help="Accepted, and so by default."
)
@click.option("-e", "--env", metavar="NAME=VALUE", multiple=True, help="A variable.")
@click.option("-u", "--user", default="", help="The user to run as.")
@click.option("-w", "--workdir", default="", help="The folder to start in.")
def execute(
    app: str,
    subject: str,
    command: tuple[str, ...],
    slot: int | None,
    node: str,
    no_tty: bool,
    habit: bool,
    env: tuple[str, ...],
    user: str,
    workdir: str,
) -> None:
    """Run a command inside a running task, on whichever node it is, and pass on its exit code."""
    client = Client()
    task_id = (
        subject if is_task_id(subject) else _find_task(client, app or project_name(), subject, slot, node)
    )
    command = command[1:] if command[0] == "--" else command
    tty = not no_tty and sys.stdin.isatty() and sys.stdout.isatty()
    environment = ({"TERM": os.environ.get("TERM", "xterm")} if tty else {}) | pairs(env)
    with (
        client.execute(
            task_id,
            command,
            tty=tty,
            stdin=True,
            user=user,
            working_dir=workdir,
            environment=environment,
            size=_size() if tty else None,
        ) as session,
        _raw_terminal(session, tty),
    ):
        threading.Thread(target=_copy_input, args=(session,), daemon=True).start()
        for stream, data in session:
            try:
                click.echo(data, nl=False, err=stream == 2)
            except BrokenPipeError:  # Further up, it would pass for the server's connection.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                sys.exit(128 + signal.SIGPIPE)
    sys.exit(session.exit_code)


def _find_task(client: Client, app: str, service: str, slot: int | None, node: str) -> str:
    for task in client.tasks(app, [service], node=node):
        if task.state == "running" and slot in (None, task.slot):
            return task.id
    raise NotFound(f"{service} has no such running task", f"See `orlop ps -p {app}`.")


def _size() -> tuple[int, int]:
    size = os.get_terminal_size()
    return size.lines or 24, size.columns or 80


@contextmanager
def _raw_terminal(session: Session, is_wanted: bool) -> Iterator[None]:
    if not is_wanted:
        yield
        return
    import termios
    import tty

    saved = termios.tcgetattr(sys.stdin)
    # Sending takes a lock and may wait, which a signal's handler must not. This kind of queue does neither.
    changes = queue.SimpleQueue[int]()
    signal.signal(signal.SIGWINCH, lambda number, _: changes.put(number))
    threading.Thread(target=_copy_sizes, args=(session, changes), daemon=True).start()
    tty.setraw(sys.stdin, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, saved)


def _copy_sizes(session: Session, changes: queue.SimpleQueue[int]) -> None:
    with suppress(OSError):  # The terminal may have gone.
        while changes.get():
            session.resize(*_size())


def _copy_input(session: Session) -> None:
    with suppress(OSError):
        while data := os.read(0, 2**16):
            session.write(data)
    session.close_input()
