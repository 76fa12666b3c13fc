"""Becoming the one keeper of the current folder. Standard input is a connection to the agent that asked."""

import fcntl
import gc
import os
import resource
import signal
import socket
import time
from contextlib import suppress

from . import SOCKET, TASKS, cgroups
from .keeper import Keeper
from .loop import Loop
from .spawn import become_subreaper


def main() -> None:
    os.umask(0o077)
    lock = os.open("keeper.lock", os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return  # The agent sees us go, and tries the socket again.
    cgroups.settle_in_scope()
    if os.fork():  # The agent is left with no child to reap.
        os._exit(0)
    os.setsid()
    become_subreaper()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    _reset_signals()
    os.makedirs(TASKS, exist_ok=True)

    loop = Loop()
    keeper = Keeper(loop)
    keeper.connect(socket.socket(fileno=os.dup(0)))
    os.dup2(1, 0)  # Which is /dev/null.
    _watch_children(loop, keeper)
    _listen(loop, keeper)
    gc.freeze()  # A collection in a child would touch, and so copy, every page.
    keeper.serve()


def _reset_signals() -> None:
    """Tasks would otherwise ignore whatever the agent did, as under nohup."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)


def _watch_children(loop: Loop, keeper: Keeper) -> None:
    wakened, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    def reap() -> None:
        os.read(wakened, 2**16)
        keeper.reap()

    loop.watch(wakened, reap)


def _listen(loop: Loop, keeper: Keeper) -> None:
    with suppress(FileNotFoundError):
        os.unlink(SOCKET)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SOCKET)  # Relative, since a socket's path has at most 107 bytes.
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)

    def accept() -> None:
        try:
            keeper.connect(listener.accept()[0])
        except OSError:
            time.sleep(0.01)  # Out of descriptors. The caller stays in the queue, so we would spin.

    loop.watch(listener.fileno(), accept)
