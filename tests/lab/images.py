"""Images made from Debian's static busybox, with no engine and no network."""

import functools
import gzip
import hashlib
import http.client
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from urllib.parse import urlsplit

BUSYBOX = Path("/bin/busybox")

_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_CONFIG = "application/vnd.docker.container.image.v1+json"
_LAYER = "application/vnd.docker.image.rootfs.diff.tar.gzip"
_FILES = {
    "etc/passwd": "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "www/index.html": "hello\n",
}


class Image:
    """Busybox and `files` (path to text). `config` takes an image's own keys, such as Cmd and Volumes."""

    def __init__(self, name, files=None, **config):
        self.name = name
        self._layers = [_busybox(), _tar({**_FILES, **(files or {})})]
        self._config = json.dumps(
            {
                "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
                "os": "linux",
                "created": "2020-01-01T00:00:00Z",
                "config": {"Env": ["PATH=/bin"], "Cmd": ["sh"], "Labels": {"lab.image": name}, **config},
                "rootfs": {"type": "layers", "diff_ids": [_digest(layer) for layer in self._layers]},
            }
        ).encode()

    def archive(self):
        """What `docker save` would write."""
        layers = {f"{number}/layer.tar": layer for number, layer in enumerate(self._layers)}
        manifest = [{"Config": "config.json", "RepoTags": [self.name], "Layers": list(layers)}]
        return _tar({**layers, "config.json": self._config, "manifest.json": json.dumps(manifest)})

    def push(self):
        """Uploads it to the registry in its name, which the calling thread must be able to reach."""
        registry, path = self.name.split("/", 1)
        repository, tag = path.split(":")

        def upload(kind, data):
            place = urlsplit(_request(registry, "POST", f"/v2/{repository}/blobs/uploads/"))
            _request(registry, "PUT", f"{place.path}?{place.query}&digest={_digest(data)}", data)
            return {"mediaType": kind, "size": len(data), "digest": _digest(data)}

        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST,
            "config": upload(_CONFIG, self._config),
            "layers": [upload(_LAYER, gzip.compress(layer, 1, mtime=0)) for layer in self._layers],
        }
        _request(registry, "PUT", f"/v2/{repository}/manifests/{tag}", json.dumps(manifest), _MANIFEST)


def from_debian(*programs):
    """Files for an image: these programs of this machine's, and their libraries."""
    paths = [shutil.which(program, path="/usr/bin:/usr/sbin") for program in programs]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *paths], text=True))
    named = {f"bin/{program}": path for program, path in zip(programs, paths, strict=True)}
    return {name: Path(path).read_bytes() for name, path in (named | {p: p for p in libraries}).items()}


def _request(registry, method, path, body=None, kind="application/octet-stream"):
    connection = http.client.HTTPConnection(registry, timeout=30)
    try:
        connection.request(method, path, body, {"Content-Type": kind})
        response = connection.getresponse()
        assert response.status < 300, response.read()
        return response.getheader("Location")
    finally:
        connection.close()


@functools.cache
def _busybox():
    programs = subprocess.check_output([BUSYBOX, "--list"], text=True).split()
    links = {f"bin/{name}": "busybox" for name in programs if name != "busybox"}
    return _tar({"bin/busybox": BUSYBOX.read_bytes()}, links, folders={"bin": 0o755, "tmp": 0o1777})


def _tar(files, links=None, folders=None):
    def entry(name, **fields):
        info = tarfile.TarInfo(name.lstrip("/"))
        for field, value in fields.items():
            setattr(info, field, value)
        return info

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, mode in (folders or {}).items():
            tar.addfile(entry(name, type=tarfile.DIRTYPE, mode=mode))
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            tar.addfile(entry(name, size=len(data), mode=0o755), io.BytesIO(data))
        for name, target in (links or {}).items():
            tar.addfile(entry(name, type=tarfile.SYMTYPE, linkname=target))
    return buffer.getvalue()


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
