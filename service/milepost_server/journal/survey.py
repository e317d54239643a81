"""What the store's journal entries say."""

import contextlib
import functools
from collections import defaultdict
from typing import Any

from milepost_core.format import journal
from milepost_core.format.journal import Account, Subject
from milepost_core.protocol.errors import IntegrityError
from milepost_server.storage.store import Store, in_parallel


def survey(store: Store, run: str | None = None) -> dict[Subject, Account]:
    """With the name of a run, it leaves out the checkpoints of runs that have other names."""
    revisions = defaultdict(list)
    for key, _ in store.listing(journal.PREFIX):
        if parsed := journal.parse_key(key):
            revisions[parsed[0]].append((parsed[1], key))
    accounts = {subject: Account(sorted(each, reverse=True)) for subject, each in revisions.items()}
    read = functools.partial(_read, store)
    in_parallel(read, [account for subject, account in accounts.items() if not subject.version])
    others = {
        subject[:2]
        for subject, account in accounts.items()
        if run is not None and subject.run and account.fields and account.fields["name"] != run
    }
    accounts = {
        each: account for each, account in accounts.items() if not (each.version and each[:2] in others)
    }
    in_parallel(read, [account for subject, account in accounts.items() if subject.version])
    deleted = {each.project for each, account in accounts.items() if (account.fields or {}).get("deleted_at")}
    for subject, account in accounts.items():
        owner = accounts.get(subject._replace(version=0)) if subject.version else None
        if subject.run and (subject.project in deleted or (owner and owner.lacks(subject.version))):
            account.fields, account.deleted, account.damaged = None, True, False
    return accounts


def _read(store: Store, account: Account) -> None:
    for _, key in account.revisions:
        with contextlib.suppress(IntegrityError):
            account.fields = journal.unpack(store.get(key) or b"")
            account.deleted = account.fields is None
            return
        account.damaged = True


def audit_events(accounts: dict[Subject, Account], project: str) -> list[dict[str, Any]]:
    """The events of a project's log that can be read, from their own entries or the project's, in order."""
    repeated = (accounts.get(Subject(project), Account([])).fields or {}).get("alias_moves", [])
    own = [
        each.fields for subject, each in accounts.items() if subject.is_event and subject.project == project
    ]
    events = {event["number"]: event for event in (*repeated, *own) if event}
    return [events[number] for number in sorted(events)]
