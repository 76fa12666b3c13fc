"""Secrets are sealed on their way in, and opened only for the agent that runs a task that needs them."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from orlop.control.apps import Sealed
from orlop.control.state import State
from orlop.model.spec import AppSpec, Deployment, RegistryLogin, ServiceSpec
from orlop.model.wire import Bundle
from orlop.pki.sealing import Sealer


def seal(sealer: Sealer, deployment: Deployment) -> Sealed:
    app = deployment.app.name
    files = {key: sealer.seal(app, content) for key, content in deployment.contents.items()}
    logins = {
        image: sealer.seal(app, msgspec.json.encode(login)) for image, login in deployment.logins.items()
    }
    ids = {key: content.id for key, content in files.items()}
    return Sealed(
        AppSpec(app, tuple(_renamed(spec, ids) for spec in deployment.app.services)),
        (*files.values(), *logins.values()),
        tuple((image, content.id) for image, content in logins.items()),
        deployment.keep,
    )


def _renamed(spec: ServiceSpec, ids: Mapping[str, str]) -> ServiceSpec:
    if not spec.task.files:
        return spec
    files = tuple(replace(file, content=ids[file.content]) for file in spec.task.files)
    return replace(spec, task=replace(spec.task, files=files))


def open_bundle(sealer: Sealer, state: State, revision_id: str) -> Bundle:
    revision = state.revisions[revision_id]
    app = state.apps[state.services[revision.service].app]
    task = revision.spec.task
    contents = {file.content: sealer.open(state.contents[file.content]) for file in task.files}
    login = None
    if login_id := app.logins.get(task.image):
        login = msgspec.json.decode(sealer.open(state.contents[login_id]), type=RegistryLogin)
    return Bundle(app.id, revision.spec, contents, login)
