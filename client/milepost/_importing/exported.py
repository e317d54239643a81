"""A folder that `pull --all` wrote. It lists its checkpoints and its history, so nothing is guessed."""

import array
import contextlib
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson
from blake3 import blake3

from milepost._importing.checkpoints import Checkpoint
from milepost._importing.contents import Facts
from milepost._importing.layout import Group
from milepost._importing.report import ImportReport
from milepost._importing.sources import Store
from milepost._load.exporting import CHECKPOINTS_FILE, RUN_FILE
from milepost.errors import InvalidRequest
from milepost_core.analysis import export
from milepost_core.analysis.points import ABSENT, FIELDS, METRIC_ROW, STEP_ROW, Points, build, in_order
from milepost_core.format.members import check_names
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry, Run
from milepost_core.protocol.telemetry import NewMessage


@dataclass(frozen=True)
class Export:
    store: Store
    root: str
    run: Run
    written_with: Any

    @classmethod
    def find(cls, store: Store) -> "Export | None":
        """The source, if it is such a folder."""
        for path in (each for each in store.files if posixpath.basename(each) == RUN_FILE):
            try:
                about = orjson.loads(store.read(path))
                found = cls(
                    store, posixpath.dirname(path), wire.parse(Run, about["run"]), about["written_with"]
                )
            except (LookupError, TypeError, ValueError):  # another tool's file of that name
                continue
            if "/" in found.root:
                raise InvalidRequest(
                    f"{found.root} was written by `pull --all`; import that folder by itself"
                )
            return found
        return None

    @property
    def logs(self) -> list[str]:
        return [f"{self.root}/{kind}.csv" for kind in export.KINDS]

    def checkpoints(self, report: ImportReport) -> list[Checkpoint]:
        """Those that are whole, in the order of their commits. Everything else is reported."""
        found, used = [], {*self.logs, f"{self.root}/{RUN_FILE}", f"{self.root}/{CHECKPOINTS_FILE}"}
        with self._reading(CHECKPOINTS_FILE) as data:
            for listed in orjson.loads(data):
                entry = wire.parse(Entry, listed | {"run": self.run.id})
                folder = f"{self.root}/{listed['folder']}"
                sizes = wire.parse(dict[str, int], listed["files"])
                check_names(list(sizes))
                members = {name: f"{folder}/{name}" for name in sizes}
                used.update(members.values())
                files = self.store.files
                wrong = [
                    n for n, path in members.items() if path not in files or files[path].size != sizes[n]
                ]
                if wrong or not members:
                    why = f"{wrong[0]} is missing, or has changed in size" if wrong else "it has no files"
                    report.leave_out(folder, why)
                    continue
                is_folder = entry.kind == "folder" or len(members) > 1
                group = Group(folder if is_folder else next(iter(members.values())), members, is_folder)
                stamp = self._id(entry.version, self.written_with)
                found.append(Checkpoint(group, stamp, entry.step, CHECKPOINTS_FILE, None, Facts(), entry))
        for path in sorted(self.store.files.keys() - used):
            report.skip(path, f"{CHECKPOINTS_FILE} does not list it")
        return found

    def series(self) -> dict[str, Points]:
        """The one without a name is that of the step records."""
        steps: dict[str, array.array[int]] = defaultdict(lambda: array.array("q"))
        values: dict[str, array.array[float]] = defaultdict(lambda: array.array("d"))
        for kind, columns in (("steps", FIELDS), ("metrics", ("value",))):
            with self._reading(f"{kind}.csv") as data:
                for row in export.read_csv(data):
                    steps[name := row.get("name", "")].append(int(row["step"]))
                    values[name].extend(float(row[each]) if row[each] else ABSENT for each in columns)
        return {
            name: in_order(build(METRIC_ROW if name else STEP_ROW, steps[name], values[name]))
            for name in steps
        }

    def messages(self) -> list[NewMessage]:
        with self._reading("messages.csv") as data:
            return [
                wire.parse(
                    NewMessage,
                    {"text": row["text"], "level": row["level"], "id": self._id(number, row)}
                    | {"timestamp_secs": float(row["timestamp_secs"])},
                )
                for number, row in enumerate(export.read_csv(data))
            ]

    def _id(self, *parts: object) -> str:
        """It is the same for every copy of the folder, and for a later export of the run."""
        return blake3(orjson.dumps([self.run.id, *parts])).hexdigest(16)

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[bytes]:
        path = f"{self.root}/{name}"
        if path not in self.store.files:
            raise InvalidRequest(f"{path} is missing; run `pull --all` again, to finish the folder")
        try:
            yield self.store.read(path)
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise InvalidRequest(f"{path} is cut short or damaged: {error}") from None
