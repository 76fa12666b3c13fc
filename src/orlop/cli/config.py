"""`orlop config`, which needs no cluster."""

import json

import click

from orlop.cli.project import ProjectOptions, load, project_options


@click.command()
@project_options
@click.option(
    "--format", "output_format", type=click.Choice(["yaml", "json"]), default="yaml", show_default=True
)
@click.option("--services", is_flag=True, help="Print only the names of the active services.")
@click.option("-q", "--quiet", is_flag=True, help="Only check the files.")
def config(project: ProjectOptions, output_format: str, services: bool, quiet: bool) -> None:
    """Print the Compose project with all files merged and all variables filled in."""
    loaded = load(project)
    if quiet:
        return
    if services:
        for name in loaded.config()["services"]:
            click.echo(name)
    elif output_format == "json":
        click.echo(json.dumps(loaded.config(), indent=2, sort_keys=True))
    else:
        click.echo(loaded.to_yaml(), nl=False)
