"""What the store's records say."""

import bisect
import contextlib
import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from milepost_core.protocol.errors import IntegrityError
from milepost_server.db import journal
from milepost_server.db.journal import Subject
from milepost_server.storage.store import Store, in_parallel


@dataclass
class Account:
    """The records of one subject, as numbers and keys, newest first; and the newest that can be read."""

    revisions: list[tuple[int, str]]
    fields: dict[str, Any] | None = None
    deleted: bool = False
    # Whether a newer record than that could not be read.
    damaged: bool = False

    def lacks(self, version: int) -> bool:
        """Of a run: whether that entry is known to have been deleted."""
        if self.fields is None or version > self.fields["last_version"]:
            return self.deleted
        ranges = self.fields["versions"]
        after = bisect.bisect_right(ranges, version, key=lambda each: each[0])
        return not after or version > ranges[after - 1][1]


def survey(store: Store) -> dict[Subject, Account]:
    revisions = defaultdict(list)
    for key, _ in store.listing(journal.PREFIX):
        if parsed := journal.parse_key(key):
            revisions[parsed[0]].append((parsed[1], key))
    accounts = {subject: Account(sorted(each, reverse=True)) for subject, each in revisions.items()}
    in_parallel(functools.partial(_read, store), list(accounts.values()))
    for subject, account in accounts.items():
        if (
            subject.version
            and (run := accounts.get(subject._replace(version=0)))
            and run.lacks(subject.version)
        ):
            account.fields, account.deleted, account.damaged = None, True, False
    return accounts


def _read(store: Store, account: Account) -> None:
    for _, key in account.revisions:
        with contextlib.suppress(IntegrityError):
            account.fields = journal.unpack(store.get(key) or b"")
            account.deleted = account.fields is None
            return
        account.damaged = True
