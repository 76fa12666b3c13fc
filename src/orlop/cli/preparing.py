"""Adds to a project what only this machine has: built images, project files and registry logins."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from orlop.cli.building import with_built_images
from orlop.cli.guests import with_uploaded_assets
from orlop.cli.logins import find_logins
from orlop.cli.shipping import with_shipped_files
from orlop.client import Client
from orlop.compose import Translation
from orlop.model.errors import Invalid
from orlop.model.spec import AppSpec, Deployment
from orlop.model.validation import suggestion


def complete(client: Client, translation: Translation, *, upload: bool) -> Deployment:
    """Without `upload`, the cluster and registries get nothing, and the result is good for a plan only."""
    app = translation.deployment.app
    specs = with_shipped_files(client if upload else None, translation.deployment, translation.directory)
    specs = with_uploaded_assets(client if upload else None, specs, translation.directory)
    if translation.builds:
        specs = with_built_images(client, app.name, specs, translation.builds, upload=upload)
    pulled = {spec.task.image for spec in specs if spec.task.image and spec.task.pull != "never"}
    return replace(translation.deployment, app=AppSpec(app.name, specs), logins=find_logins(pulled))


def narrowed(translation: Translation, names: Sequence[str], *, with_dependencies: bool) -> Translation:
    """Only some of the services. The others stay as they are in the cluster."""
    deployment = translation.deployment
    specs = {spec.name: spec for spec in deployment.app.services}
    wanted = list(names)
    for name in wanted:
        if name not in specs:
            raise Invalid(f"the project has no service {name}", suggestion(name, specs))
        if with_dependencies:
            wanted += [
                d.service for d in specs[name].depends_on if d.service in specs and d.service not in wanted
            ]
    chosen = tuple(spec for name, spec in specs.items() if name in wanted)
    images = {spec.task.image for spec in chosen}
    files = {file.content for spec in chosen for file in spec.task.files}
    deployment = Deployment(
        AppSpec(deployment.app.name, chosen),
        {key: content for key, content in deployment.contents.items() if key in files},
        keep=(*deployment.keep, *(name for name in specs if name not in wanted)),
    )
    built = [n for n, b in translation.builds.items() if n in wanted or (b.image and b.image in images)]
    for name in built:
        built += [base for base in translation.builds[name].bases.values() if base not in built]
    builds = {name: build for name, build in translation.builds.items() if name in built}
    return dataclasses.replace(translation, deployment=deployment, builds=builds)
