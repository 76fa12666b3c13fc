"""pymesos and avmesos: two clients that others wrote, fetched with pip on first use.

They stay apart from the environment's packages. pymesos needs http-parser, whose C part no longer compiles,
so only that package's Python modules are unpacked.
"""

import fcntl
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support import missing

FOLDER = Path(sys.prefix) / "mesos-peers"


def fetch_peers():
    """Returns the folder, for PYTHONPATH."""
    with open(FOLDER.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not FOLDER.exists():
            with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
                _fill(Path(scratch) / "peers", Path(scratch))
                (Path(scratch) / "peers").rename(FOLDER)
    return FOLDER


def _fill(folder, scratch):
    _pip("install", "--target", folder, "six", "requests", "pyjwt")
    _pip("install", "--target", folder, "--no-deps", "pymesos==0.3.15", "avmesos==0.4.2")
    _pip("download", "--dest", scratch, "--no-deps", "--no-binary", "http-parser", "http-parser==0.9.0")
    (folder / "http_parser").mkdir()
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        for member in archive:
            if (path := Path(member.name)).match("http_parser/*.py"):
                (folder / "http_parser" / path.name).write_bytes(archive.extractfile(member).read())


def _pip(*arguments):
    done = subprocess.run([sys.executable, "-m", "pip", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        missing(f"pymesos and avmesos, which pip could not fetch: {done.stderr.strip()[-300:]}")
