"""Serves the dashboard's files. They hold nothing of the cluster, so they need no token."""

import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from aiohttp import hdrs, web

from orlop.model.errors import NotFound

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# With Trusted Types and no policy, the browser refuses to parse any string as HTML.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # Asked for again each time, so that an upgrade shows at once.
}


class _File(NamedTuple):
    body: bytes
    content_type: str
    tag: str


def add_dashboard(app: web.Application) -> None:
    _files()  # Now, so that they are of this version even if an upgrade is installed while it runs.
    app.router.add_get("/", _serve)
    app.router.add_get("/ui/{file}", _serve)


async def _serve(request: web.Request) -> web.Response:
    file = _files().get(request.match_info.get("file", "index.html"))
    if file is None:
        raise NotFound("the dashboard has no such file")
    headers = _HEADERS | {"ETag": file.tag}
    if request.headers.get(hdrs.IF_NONE_MATCH) == file.tag:
        return web.Response(status=304, headers=headers)
    return web.Response(body=file.body, content_type=file.content_type, charset="utf-8", headers=headers)


@cache
def _files() -> dict[str, _File]:
    """Read once and looked up by name, so no request ever names a path on the disk."""
    found = {}
    for path in (files(__package__) / "static").iterdir():
        if content_type := _TYPES.get(path.name.rpartition(".")[2]):
            body = path.read_bytes()
            found[path.name] = _File(body, content_type, f'"{hashlib.sha256(body).hexdigest()[:20]}"')
    return found
