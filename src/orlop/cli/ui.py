"""`orlop ui`."""

import os
import sys
import threading
import webbrowser
from contextlib import closing, suppress

import click

from orlop.cli.output import say, show
from orlop.cli.tunnel import Tunnel
from orlop.client import Client, home
from orlop.client.dialling import Dialler
from orlop.pki.tokens import parse_token
from orlop.pki.trust import find_targets


@click.command()
@click.option("--no-open", is_flag=True, help="Only print the link.")
@click.option("--direct", is_flag=True, help="Go straight to the server. The browser must trust its ca.crt.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The tunnel's port. By default, any.")
def ui(no_open: bool, direct: bool, port: int) -> None:
    """Open the dashboard in a browser, signed in as you.

    The link works once, within two minutes. A browser does not know a cluster's own CA, so a cluster that has
    TLS is reached through a tunnel from this machine's loopback, which lasts until you press Ctrl-C.
    """
    client = Client()
    code = client.sign_in_code()
    if direct or not client.url.startswith("https:"):
        _open(f"{client.url}/#sign-in={code}", no_open)
        return
    server, token = home.default_cluster()
    dialler = Dialler(find_targets(parse_token(token), server), "")
    with closing(Tunnel(dialler, port)) as tunnel, suppress(KeyboardInterrupt):
        link = f"http://127.0.0.1:{tunnel.port}/#sign-in={code}"
        # A browser may not return until it is closed.
        threading.Thread(target=_open, args=(link, no_open), daemon=True).start()
        say(f"Passing 127.0.0.1:{tunnel.port} on to {client.url}. Press Ctrl-C to stop.")
        tunnel.run()


def _open(link: str, no_open: bool) -> None:
    show(link)
    # With no display, Python would start a text browser, which cannot run the page.
    has_display = sys.platform != "linux" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )
    if not no_open and not (has_display and webbrowser.open(link)):
        say("No browser was found. Open that link within two minutes.")
