"""Whether the database and the store belong together.

Against the wrong store every checkpoint would look damaged. Against an empty or older database some would
look absent, versions would be given out twice, and collection would delete what they need.
"""

import time

from milepost_core.format import journal
from milepost_core.protocol.errors import ServiceUnavailable
from milepost_server.db import installation
from milepost_server.db.database import Database
from milepost_server.db.journal import index
from milepost_server.storage.store import Store

IDENTITY_KEY = "_milepost/id"
STORE_IS_OLDER = "the store has lost objects, or was restored from a copy; run `milepost admin scrub --quick`"

# More than one, since transactions in different projects may commit out of order.
_NEWEST = 100
_RECHECK_SECS = 1


class Pairing:
    def __init__(self, database: Database, store: Store) -> None:
        self._database, self._store = database, store
        self.problem: str | None = None
        self._checked_at = -float("inf")

    def require(self) -> None:
        """Raise if they do not match. Meanwhile it checks again now and then, to notice a recovery."""
        has_waited = time.monotonic() > self._checked_at + _RECHECK_SECS
        if has_waited if self.problem else self._database.watermark.in_doubt:
            self.check()
        if self.problem:
            raise ServiceUnavailable(self.problem, "needs_recovery")

    def check(self) -> str | None:
        self._checked_at = time.monotonic()
        self.problem = problem = self._compare_identities() or self._compare_journals()
        # A request or a collection that is already under way must not add to the journal either.
        self._database.watermark.in_doubt = problem is not None
        return problem

    def overrule(self) -> None:
        """Let this process write the journal all the same, since it is the one that mends the problem."""
        self._database.watermark.number, self._database.watermark.in_doubt = 0, False

    def _compare_identities(self) -> str | None:
        own = installation.read(self._database)
        found = self._store.get(IDENTITY_KEY)
        if found is None and own.store_claimed:
            return "the store does not hold this database's checkpoints; check MILEPOST_STORAGE_URL"
        if found is None:
            self._store.put(IDENTITY_KEY, own.uid.encode())
        elif found != own.uid.encode():
            return (
                "the store holds the checkpoints of another database; check MILEPOST_DATABASE_URL, "
                "and if that database is lost, run `milepost admin recover`"
            )
        if not own.store_claimed:
            with self._database.write() as sql:
                installation.claim_store(sql, own.uid)
        return None

    def _compare_journals(self) -> str | None:
        newest = [key for key, _ in self._store.listing(journal.PREFIX, _NEWEST) if journal.parse_key(key)]
        known = index.known(self._database, newest)
        number, own = index.newest_written(self._database)
        # One that has been purged since the listing is in neither place.
        doubtful = [key for key in newest if key not in known]
        unknown = [
            key for key, size in zip(doubtful, self._store.sizes(doubtful), strict=True) if size is not None
        ]
        is_ahead = all((parsed := journal.parse_key(key)) and parsed[1] < number for key in unknown)
        is_missing = own and is_ahead and self._store.sizes([own]) == [None]
        if is_missing and index.newest_written(self._database)[1] == own:  # or else it has just been purged
            return STORE_IS_OLDER
        if unknown:
            return "the database is older than the store, as after a restore; run `milepost admin recover`"
        # The database matches the store, so its newest number replaces the one that this process knew.
        self._database.watermark.number = number
        return None
