"""`orlop network`."""

import ssl
import textwrap
from typing import Any

import click

from orlop.cli.options import SECONDS
from orlop.cli.output import json_option, show, show_json, show_table
from orlop.client import Client, Invalid
from orlop.pki.tokens import parse_token
from orlop.pki.trust import SERVER_NAME, find_target, trusting_context

_CONFIGS = {
    "traefik": """\
providers:
  http:
    endpoint: "{url}"
    headers:
      Authorization: "Bearer {token}"
""",
    "prometheus": """\
scrape_configs:
- job_name: orlop
  http_sd_configs:
  - url: "{url}"
    refresh_interval: 15s
    authorization:
      type: Bearer
      credentials: "{token}"
""",
}
# Prometheus before 2.45 takes a CA only as a file.
_PROMETHEUS_TRUST = f"""\
    tls_config:
      server_name: {SERVER_NAME}
      ca_file: /etc/prometheus/orlop-ca.crt  # A copy of ca.crt, which is in any server's folder.
"""


@click.group()
def network() -> None:
    """Show and change the network that joins the nodes."""


@network.command("show")
@json_option
def show_network(as_json: bool) -> None:
    """Show its settings, and who has which addresses."""
    found = Client().network()
    if as_json:
        show_json(found)
        return
    secrecy = "" if found.mode == "none" else ", encrypted" if found.encrypted else ", not encrypted"
    rows = [
        ("mode", f"{found.mode}{secrecy}"),
        ("range", f"{found.range}, a /{found.node_prefix} for each node"),
        ("port", f"{found.port}/udp" if found.port else ""),
        ("mtu", found.mtu or "detected"),
        ("allow-public", "yes" if found.allow_public else "no"),
        ("publish-on", ", ".join(found.publish_on) or "every address"),
    ]
    show_table(("SETTING", "VALUE"), rows)
    for headings, held in ((("NODE", "SUBNET"), found.subnets), (("SERVICE", "ADDRESS"), found.addresses)):
        if held:
            show("")
            show_table(headings, held.items())


@network.command("set")
@click.option("--mode", type=click.Choice(["vxlan", "wireguard", "none"]), help="Only WireGuard encrypts.")
@click.option("--range", metavar="CIDR", help="All addresses come from it. By default, 10.32.0.0/11.")
@click.option("--node-prefix", type=int, metavar="BITS", help="The size of a node's subnet. By default, 24.")
@click.option("--port", type=int, help="The tunnel's UDP port. 0 is the mode's usual one.")
@click.option("--mtu", type=int, help="That of the links between nodes. 0 has it detected.")
@click.option("--allow-public/--no-allow-public", default=None, help="Run VXLAN between public addresses.")
@click.option(
    "--publish-on",
    metavar="CIDR",
    multiple=True,
    help="Published ports answer only on nodes' addresses in these ranges. `all` lifts that.",
)
def set_network(publish_on: tuple[str, ...], **settings: Any) -> None:
    """Change its settings. The range can be changed only while no task has an address."""
    if publish_on:
        settings["publish_on"] = () if publish_on == ("all",) else publish_on
    if all(value is None for value in settings.values()):
        raise Invalid("there is nothing to set", "See `orlop network set --help`.")
    Client().change_network(**settings)


@network.command()
@click.option("--config", type=click.Choice(list(_CONFIGS)), help="Print this program's settings around it.")
@click.option("--via-nodes", is_flag=True, help="It runs outside the cluster, and must use nodes' own ports.")
@click.option("--ttl", type=SECONDS, default=0, show_default=True, help="How long it works. 0 is for ever.")
def token(config: str | None, via_nodes: bool, ttl: float) -> None:
    """Print a new token with which Traefik or Prometheus can find tasks, and do nothing else."""
    if via_nodes and not config:
        raise Invalid("--via-nodes goes with --config")
    client = Client()
    made = client.discovery_token(ttl)
    if not config:
        show(made)
        return
    target = find_target(parse_token(made))
    url = f"{target.url}/v1/discovery/{config}{'?via=nodes' * via_nodes}"
    text = _CONFIGS[config].format(url=url, token=made)
    if target.fingerprint and config == "prometheus":
        text += _PROMETHEUS_TRUST
    elif target.fingerprint:
        reached = find_target(parse_token(made), client.url)
        (authority,) = trusting_context(reached, 10).get_ca_certs(binary_form=True)
        text += "    tls:\n      ca: |\n" + textwrap.indent(ssl.DER_cert_to_PEM_cert(authority), " " * 8)
    show(text.rstrip())
