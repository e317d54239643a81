"""Steps that were logged again with other values, as by a script that is run again without `resume`.

The new values replace the old, so a chart would otherwise splice two curves with no sign of it.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import sqlalchemy as sa

from milepost_core.analysis.points import Points
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.tables import attempts, repeats


def changed_steps(old: Points, new: Points) -> list[int]:
    """A batch that is merely sent again changes none. Bits are compared, so that NaN equals itself."""
    steps, in_old, in_new = np.intersect1d(old["step"], new["step"], assume_unique=True, return_indices=True)
    differs = old["values"][in_old].view(np.uint64) != new["values"][in_new].view(np.uint64)
    changed: list[int] = steps[differs.any(axis=1)].tolist()
    return changed


def note(sql: sa.Connection, series: Mapping[str, Any], changed: list[int], last: int, end: int) -> None:
    """Note that a batch that ends at step `last` has changed values, in a series that reaches to `end`.

    The span absorbs those whose ends it has passed, so a script leaves one row however many batches it sends.
    """
    first, spliced = min(changed), last < end
    passed = sa.delete(repeats).filter_by(**series).where(repeats.c.last_step <= last)
    # Logging the newest step twice is ordinary. It counts only as the end of a longer repeat.
    if first == end:
        passed = passed.where(repeats.c.spliced)
    starts = sql.scalars(passed.returning(repeats.c.first_step)).all()
    if starts or first < end:
        span = {"first_step": min([first, *starts]), "last_step": last if spliced else max(changed)}
        sql.execute(sa.insert(repeats).values(**series, **span, spliced=spliced))


def in_history(database: Database, run: RunKey) -> list[dict[str, Any]]:
    """For each series that has any, its spans in order. The step records have no `metric`."""
    own = (attempts.c.run_id == repeats.c.run_id) & (attempts.c.number == repeats.c.attempt)
    query = (
        sa.select(repeats, attempts.c.last_step.label("until"))
        .join_from(repeats, attempts, own)
        .where(repeats.c.run_id == run.id, repeats.c.first_step <= attempts.c.last_step)
        .order_by(repeats.c.last_step)
    )
    spans = defaultdict(list)
    with database.read() as sql:
        for row in sql.execute(query):
            last, spliced = min(row.last_step, row.until), row.spliced and row.last_step < row.until
            spans[row.series].append({"first": row.first_step, "last": last, "spliced": spliced})
    return [{"metric": name or None, "spans": own_spans} for name, own_spans in spans.items()]
