import subprocess
import sys

DAEMON = """
import asyncio, contextlib, os, signal
from orlop.cli import daemons

async def deaf_at_first():
    with contextlib.suppress(asyncio.CancelledError):
        os.kill(os.getpid(), signal.SIGTERM)
        await asyncio.Future()
    await asyncio.Future()

async def work():
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(deaf_at_first())
    finally:
        print("cleaned up")

daemons._INSIST_S = 0.05
daemons._run(work())
"""


def test_a_daemon_stops_though_one_of_its_parts_misses_the_cancellation():
    done = subprocess.run([sys.executable, "-c", DAEMON], capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stdout, done.stderr) == (0, "cleaned up\n", "")
