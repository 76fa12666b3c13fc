"""`orlop systemd`."""

import re
import sys

import click

from orlop.cli.output import say

_UNIT = """\
[Unit]
Description=Orlop {role}
Wants=network-online.target
After=network-online.target{after}
StartLimitIntervalSec=0

[Service]
Environment={home}
ExecStart={command}
Restart=always
RestartSec=2
{settings}
[Install]
WantedBy=multi-user.target
"""

_SETTINGS = {
    "server": "NoNewPrivileges=yes\nProtectSystem=full\n",
    "agent": (
        "# Tasks outlive their agent, so a stop or a restart must end the agent alone.\n"
        "KillMode=process\nOOMPolicy=continue\n"
        "# For the limits of process tasks.\n"
        "Delegate=yes\nTasksMax=infinity\n"
    ),
}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("role", type=click.Choice(list(_SETTINGS)))
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@click.option("--home", default="/var/lib/orlop", show_default=True, help="ORLOP_HOME for the unit.")
def systemd(role: str, flags: tuple[str, ...], home: str) -> None:
    """Print a unit that runs `orlop server` or `orlop agent` with FLAGS.

    \b
    orlop systemd agent --join-file /etc/orlop.join > /etc/systemd/system/orlop-agent.service
    """
    from orlop.cli import daemons

    command = daemons.server if role == "server" else daemons.agent
    # A wrong flag should fail now, and not in the journal.
    command.make_context(f"orlop {role}", list(flags))
    if any(flag.partition("=")[0] == "--join" for flag in flags):
        say("warning: any user can read a unit; --join-file keeps the token out of it")
    words = " ".join(
        _quoted(word).replace("$", "$$") for word in (sys.executable, "-m", "orlop", role, *flags)
    )
    # Being after the engine, the agent stops before it, and does not take a shutdown for tasks' own exits.
    after = " docker.service podman.socket" if role == "agent" else ""
    click.echo(
        _UNIT.format(
            role=role,
            after=after,
            home=_quoted(f"ORLOP_HOME={home}"),
            command=words,
            settings=_SETTINGS[role],
        ),
        nl=False,
    )


def _quoted(word: str) -> str:
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w./:=@,%+-]+", word, re.ASCII):
        return word
    return (
        '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r") + '"'
    )
