"""The user's registry logins, as `docker login` or `podman login` left them."""

import base64
import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orlop.cli.output import say
from orlop.model.spec import RegistryLogin

_HUB = "docker.io"
_HUB_NAMES = (_HUB, "index.docker.io", "registry-1.docker.io")
_HUB_KEY = "https://index.docker.io/v1/"  # The name under which `docker login` files it.


def registry_of(image: str) -> str:
    """The registry that an image names. Empty where it names none, and the engine's default is meant."""
    first, slash, _ = image.partition("/")
    return first if slash and ("." in first or ":" in first or first == "localhost") else ""


def find_logins(images: Iterable[str]) -> dict[str, RegistryLogin]:
    """Only the logins for these images' registries leave this machine."""
    registries = {image: _canonical(registry_of(image) or _HUB) for image in images}
    configs = _configs() if registries else []
    logins = {
        name: next(filter(None, (_login(c, name) for c in configs)), None)
        for name in set(registries.values())
    }
    return {image: login for image, name in sorted(registries.items()) if (login := logins[name])}


def _canonical(registry: str) -> str:
    name = registry.removeprefix("https://").removeprefix("http://").partition("/")[0]
    return _HUB if name in _HUB_NAMES else name


def _configs() -> list[dict[str, Any]]:
    paths = [Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")) / "config.json"]
    if podman := os.environ.get("REGISTRY_AUTH_FILE"):
        paths.append(Path(podman))
    elif runtime := os.environ.get("XDG_RUNTIME_DIR"):
        paths.append(Path(runtime, "containers", "auth.json"))
    configs = []
    for path in filter(os.path.exists, paths):
        try:
            configs.append(dict(json.loads(path.read_bytes())))
        except (OSError, ValueError, TypeError) as error:
            say(f"warning: the registry logins in {path} are left out, since it cannot be read: {error}")
    return configs


def _login(config: dict[str, Any], registry: str) -> RegistryLogin | None:
    key = _HUB_KEY if registry == _HUB else registry
    try:
        if helper := config.get("credHelpers", {}).get(key) or config.get("credsStore"):
            return _ask_helper(helper, key)
        entry: dict[str, str] = next(
            (found for name, found in config.get("auths", {}).items() if _canonical(name) == registry), {}
        )
        username, _, password = base64.b64decode(entry.get("auth", "")).decode().partition(":")
        login = RegistryLogin(
            username or entry.get("username", ""),
            password or entry.get("password", ""),
            entry.get("identitytoken", ""),
        )
    except (OSError, ValueError, LookupError, AttributeError, TypeError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else type(error).__name__
        say(f"warning: the login for {registry} is left out, since it cannot be read: {cause}")
        return None
    return login if login != RegistryLogin() else None


def _ask_helper(helper: str, key: str) -> RegistryLogin | None:
    answer = subprocess.run(
        [f"docker-credential-{helper}", "get"], input=key.encode(), capture_output=True, timeout=60
    )
    if answer.returncode:
        return None  # It has no login for that registry.
    found = json.loads(answer.stdout)
    if found["Username"] == "<token>":
        return RegistryLogin(identity_token=found["Secret"])
    return RegistryLogin(found["Username"], found["Secret"])
