"""Recovery, from start to finish. It deletes nothing from the store, and may be stopped and run again."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field

from milepost_core.format.journal import Account, Subject
from milepost_core.protocol.errors import Conflict
from milepost_server.db import installation
from milepost_server.db.catalog import health, projects
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.journal import gaps, index, rebuild, replay
from milepost_server.journal import inventory, telemetry, writer
from milepost_server.journal.pairing import IDENTITY_KEY, STORE_IS_OLDER
from milepost_server.journal.survey import audit_events, survey
from milepost_server.service import Service
from milepost_server.storage.store import in_parallel


@dataclass
class Recovered:
    needed: bool
    projects: int = 0
    runs: int = 0
    checkpoints: int = 0
    checkpoints_hit: list[str] = field(default_factory=list)
    damaged_records: list[str] = field(default_factory=list)


def recover(service: Service) -> Recovered:
    """Services stay shut meanwhile, because the database learns of the journal last of all."""
    if (problem := service.pairing.check()) is None:
        # A backup that is newer than the last journal entry may still lack telemetry.
        count, damaged = telemetry.restore(service, set())
        totals = rebuild.count(service.database)
        return Recovered(True, *totals, damaged_records=damaged) if count else Recovered(needed=False)
    if problem == STORE_IS_OLDER:
        raise Conflict(problem)
    accounts, identity = survey(service.store), service.store.get(IDENTITY_KEY)
    in_store = {subject.project for subject in accounts}
    in_database = {project.uid for project in projects.every(service.database)}
    if (in_database and not in_database & in_store) or not (identity or accounts):
        raise Conflict(
            "the store holds nothing of this database; check MILEPOST_STORAGE_URL and MILEPOST_DATABASE_URL"
        )
    index.forget(service.database, None)
    service.pairing.overrule()

    by_project: dict[str, dict[Subject, Account]] = {uid: {} for uid in in_store | in_database}
    for subject, account in accounts.items():
        by_project[subject.project][subject] = account

    def is_living(uid: str) -> bool:
        return not (accounts.get(Subject(uid), Account([])).fields or {}).get("deleted_at")

    # The deleted go first, since a living project may have the name that one of them has in the database.
    keys = [_recover_project(service, uid, by_project[uid]) for uid in sorted(by_project, key=is_living)]

    _, damaged = telemetry.restore(
        service, {each[:2] for each, account in accounts.items() if account.deleted and not each.version}
    )
    found = [
        (key, subject, number, bool(age or (subject.version and account.deleted)))
        for subject, account in accounts.items()
        for age, (number, key) in enumerate(account.revisions)
    ]
    with service.database.write() as sql:
        installation.claim_store(sql, identity.decode() if identity else None)
        index.learn(sql, found)
        for key in keys:
            rebuild.note_the_rest(sql, key, accounts)
    service.pairing.check()
    writer.flush(service)

    hit = [name for key in keys for name in health.damaged_checkpoints(service.database, key)]
    damaged += [account.revisions[0][1] for account in accounts.values() if account.damaged]
    return Recovered(True, *rebuild.count(service.database), hit, damaged)


def _recover_project(service: Service, uid: str, accounts: dict[Subject, Account]) -> ProjectKey:
    key = rebuild.project(service.database, uid, accounts.get(Subject(uid), Account([])))
    inventory.take(service, key)

    def chunks_of(manifests: list[str]) -> list[set[str]]:
        return in_parallel(functools.partial(inventory.chunks_named, service, key), manifests, 4)

    saved: dict[str, dict[int, Account]] = defaultdict(dict)
    saved |= {run: {} for run in rebuild.run_uids(service.database, key)}
    for subject, account in accounts.items():
        if subject.run:
            saved[subject.run] |= {subject.version: account} if subject.version else {}
    runs = {run: accounts.get(Subject(uid, run), Account([])) for run in saved}
    for run, account in sorted(runs.items(), key=lambda each: each[1].revisions[:1]):
        rebuild.run(service.database, key, run, account, saved[run], chunks_of)
    replay.audit_log(service.database, key, audit_events(accounts, uid))
    gaps.settle(service.database, key, all_read=not any(account.damaged for account in accounts.values()))
    return key
