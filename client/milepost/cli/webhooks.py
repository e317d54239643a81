"""`milepost webhook`."""

from typing import Annotated

import typer

from milepost.cli.remote import connect_to_project
from milepost.cli.terminal import AsJson, note, print_list, report
from milepost.cli.units import local_time
from milepost_core.protocol import wire
from milepost_core.protocol.webhooks import NewWebhook

app = typer.Typer(no_args_is_help=True, help="Send a project's events to a URL. These need an admin token.")


@app.command()
def add(
    project: str,
    url: str,
    event: Annotated[list[str] | None, typer.Option(help="Such as run.diverged. By default, all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a webhook, and print the secret that signs its messages."""
    added = connect_to_project(project).add_webhook(wire.parse(NewWebhook, {"url": url, "events": event}))
    report(as_json, added, added.secret)
    note(f"That secret signs the messages of webhook {added.id}, which gets {', '.join(added.events)}.")


@app.command("list")
def list_webhooks(project: str, as_json: AsJson = False) -> None:
    """List a project's webhooks."""
    found = list(connect_to_project(project).webhooks())
    print_list(as_json, found, ("ID", "URL", "EVENTS"), [(w.id, w.url, " ".join(w.events)) for w in found])


@app.command()
def remove(project: str, webhook_id: str) -> None:
    """Remove a webhook, by the id that `list` shows."""
    connect_to_project(project).remove_webhook(webhook_id)
    note(f"Removed webhook {webhook_id}.")


@app.command()
def failures(project: str, as_json: AsJson = False) -> None:
    """List the messages that have been tried and have not arrived."""
    found = list(connect_to_project(project).webhook_failures())
    rows = [
        (
            f.webhook,
            f.type,
            local_time(f.created_at),
            f.tries,
            local_time(f.next_try_at) or "given up",
            f.error,
        )
        for f in found
    ]
    print_list(as_json, found, ("WEBHOOK", "EVENT", "MADE", "TRIES", "NEXT", "ERROR"), rows)
