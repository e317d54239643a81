"""Recovery, from start to finish. It deletes nothing from the store, and may be stopped and run again."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

import sqlalchemy as sa

from milepost_core.protocol.errors import Conflict
from milepost_server.db import journal, tables
from milepost_server.db.catalog import health, projects
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.journal import Subject
from milepost_server.db.paging import batches
from milepost_server.journal import inventory, rebuild
from milepost_server.journal import writer as mirror
from milepost_server.journal.pairing import IDENTITY_KEY, STORE_IS_OLDER
from milepost_server.journal.survey import Account, survey
from milepost_server.service import Service

_runs, _entries = tables.runs.c, tables.entries.c


@dataclass
class Recovered:
    needed: bool
    projects: int = 0
    runs: int = 0
    checkpoints: int = 0
    checkpoints_hit: list[str] = field(default_factory=list)
    damaged_records: list[str] = field(default_factory=list)


def recover(service: Service) -> Recovered:
    """Services stay shut meanwhile, because the database learns of the store's records last of all."""
    if (problem := service.pairing.check()) is None:
        return Recovered(needed=False)
    if problem == STORE_IS_OLDER:
        raise Conflict(problem)
    accounts, identity = survey(service.store), service.store.get(IDENTITY_KEY)
    in_store = {subject.project for subject in accounts}
    in_database = {project.uid for project in projects.every(service.database)}
    if (in_database and not in_database & in_store) or not (identity or accounts):
        raise Conflict(
            "the store holds nothing of this database; check MILEPOST_STORAGE_URL and MILEPOST_DATABASE_URL"
        )
    with service.database.write() as sql:
        sql.execute(sa.delete(tables.records))
    service.pairing.overrule()

    by_project: dict[str, dict[Subject, Account]] = {uid: {} for uid in in_store | in_database}
    for subject, account in accounts.items():
        by_project[subject.project][subject] = account
    keys = [_recover_project(service, uid, own) for uid, own in by_project.items()]

    with service.database.write() as sql:
        adopted = sa.update(tables.installation).values(store_claimed=bool(identity))
        sql.execute(adopted.values(uid=identity.decode()) if identity else adopted)
        _learn(sql, accounts)
        for key in keys:
            _record_the_rest(sql, key, accounts)
    service.pairing.check()
    mirror.flush(service)

    with service.database.read() as sql:
        living = sa.select(_runs.id).where(_runs.name.is_not(None))
        runs = sql.execute(sa.select(sa.func.count()).select_from(living.subquery())).scalar_one()
        entries = sql.execute(sa.select(sa.func.count()).where(_entries.run_id.in_(living))).scalar_one()
    hit = [name for key in keys for name in health.damaged_checkpoints(service.database, key)]
    damaged = [account.revisions[0][1] for account in accounts.values() if account.damaged]
    return Recovered(True, len(keys), runs, entries, hit, damaged)


def _recover_project(service: Service, uid: str, accounts: dict[Subject, Account]) -> ProjectKey:
    key = rebuild.project(service, uid, accounts.get(Subject(uid), Account([])))
    inventory.take(service, key)
    saved: dict[str, dict[int, Account]] = defaultdict(dict)
    with service.database.read() as sql:
        saved |= {run: {} for run in sql.scalars(sa.select(_runs.uid).filter_by(project_id=key.id))}
    for subject, account in accounts.items():
        if subject.run:
            saved[subject.run] |= {subject.version: account} if subject.version else {}
    runs = {run: accounts.get(Subject(uid, run), Account([])) for run in saved}
    for run, account in sorted(runs.items(), key=lambda each: each[1].revisions[:1]):
        rebuild.run(service, key, run, account, saved[run])
    inventory.settle(service, key, all_read=not any(account.damaged for account in accounts.values()))
    return key


def _learn(sql: sa.Connection, accounts: dict[Subject, Account]) -> None:
    rows, now = [], time.time()
    for subject, account in accounts.items():
        for age, (number, key) in enumerate(account.revisions):
            outdated_at = now if age or (subject.version and account.deleted) else None
            rows.append({"key": key, "number": number, "subject": str(subject), "outdated_at": outdated_at})
    for batch in batches(rows):
        sql.execute(sa.insert(tables.records), batch)


def _record_the_rest(sql: sa.Connection, key: ProjectKey, accounts: dict[Subject, Account]) -> None:
    """Give a record to whatever the catalogue now has and the store has no sound record of."""
    journal.note_project(sql, key.id)
    sound = {
        subject for subject, account in accounts.items() if subject.project == key.uid and not account.damaged
    }
    for run_id, uid in sql.execute(sa.select(_runs.id, _runs.uid).filter_by(project_id=key.id)).all():
        journal.note_run(sql, run_id)
        rows = sql.execute(sa.select(_entries.id, _entries.version).filter_by(run_id=run_id)).all()
        ids = [row.id for row in rows if Subject(key.uid, uid, row.version) not in sound]
        for batch in batches(ids):
            journal.note_entries(sql, run_id, batch)
