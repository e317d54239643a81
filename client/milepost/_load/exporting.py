"""Writing checkpoints for other tools: one in a format of choice, or all that a run has."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import orjson

from milepost._client import download
from milepost._client.routes import RunClient
from milepost._load import driver, torch_file
from milepost._session.connection import Connection
from milepost.entry import CheckpointEntry, reference
from milepost.errors import CheckpointNotFound, DeserializeError, IntegrityError, InvalidRequest, NotFound
from milepost_core.analysis import export
from milepost_core.files import globs
from milepost_core.files.folder import StagedFolder, writing
from milepost_core.files.globs import FileFilter, Globs
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry, Selector

Format: TypeAlias = Literal["safetensors", "torch"]

RUN_FILE, CHECKPOINTS_FILE = "run.json", "checkpoints.json"

_log = logging.getLogger("milepost")


@dataclass(frozen=True)
class Choice:
    """What to write of a checkpoint. By default, its files as they were saved."""

    keys: tuple[str, ...] | None
    only: FileFilter
    strip_prefix: str | None
    format: Format | None

    @classmethod
    def of(cls, keys: Globs, files: Globs, exclude: Globs, strip_prefix: object, form: object) -> "Choice":
        choice = cls(
            None if keys is None else tuple(globs.listed(keys)),
            FileFilter.of(files, exclude),
            wire.parse(str | None, strip_prefix, "strip_prefix") or None,
            wire.parse(Format | None, form, "format"),
        )
        if choice.only != FileFilter() and (keys is not None or form is not None):
            raise InvalidRequest(
                "files and exclude pick saved files, so they do not go with keys or a format"
            )
        return choice


def write_checkpoint(
    connection: Connection,
    client: RunClient,
    selector: Selector,
    folder: Path,
    choice: Choice,
    overwrite: bool,
) -> CheckpointEntry:
    if choice.format is not None:
        with download.opened(client, selector) as found:
            selector, saved = Selector(version=found.entry.version), found.view.outline.files
            formats = [(each.format or "").partition("-")[0] for each in saved.members] if saved else []
            # A file that is in that format already may hold objects that only its own bytes can give back.
            if formats != [choice.format] or choice.keys or choice.strip_prefix:
                if choice.format == "torch":
                    return torch_file.write(
                        connection, client, found, folder, choice.keys, choice.strip_prefix, overwrite
                    )
                choice = dataclasses.replace(choice, keys=choice.keys or (driver.WHOLE if saved else None))
    return driver.load_files(
        connection, client, selector, folder, choice.keys, overwrite, choice.only, prefix=choice.strip_prefix
    )


def write_run(connection: Connection, folder: Path, choice: Choice) -> list[tuple[Entry, Path]]:
    """Each checkpoint's folder appears whole, so a second call writes only those that are missing."""
    client = connection.client
    about = wire.plain({"run": client.info(), "written_with": choice})
    with writing(folder):
        _check_own(folder, about)
        _replace(folder / RUN_FILE, [orjson.dumps(about, option=orjson.OPT_INDENT_2)])
    written, failures = [], []
    for entry in list(client.entries(superseded=True)):
        home = folder / "superseded" if entry.superseded else folder
        name = f"v{entry.version}" + f"-step-{entry.step}" * (entry.step is not None)
        try:
            with writing(folder):
                _move_if_elsewhere(folder, home / name)
            if not (home / name).exists():
                picked = Selector(version=entry.version)
                write_checkpoint(connection, client, picked, home / name, choice, False)
            written.append((entry, home / name))
        except CheckpointNotFound:
            _log.warning("milepost: %s was deleted before its turn came", reference(entry))
        except (IntegrityError, DeserializeError, NotFound) as error:
            _log.error("milepost: %s was not written: %s", reference(entry), error)
            failures.append(error)
    with writing(folder):
        listed = _listing(folder, written)
        _replace(folder / CHECKPOINTS_FILE, [orjson.dumps(listed, option=orjson.OPT_INDENT_2)])
        for kind in export.KINDS:
            _replace(folder / f"{kind}.csv", export.write(history(client, kind), kind, "csv"))
    if failures:
        first = failures[0]
        raise type(first)(f"{len(failures)} checkpoint(s) were not written. The first: {first}", first.code)
    return written


def history(client: RunClient, kind: export.Kind) -> Iterator[Any]:
    """Page by page, and not by the service's own export, so that a page can be retried."""
    if kind == "metrics":
        return ({"name": name, **row} for name in client.metric_names() for row in client.metric(dict, name))
    return client.steps(dict) if kind == "steps" else client.messages(dict)


def _listing(folder: Path, written: list[tuple[Entry, Path]]) -> list[dict[str, Any]]:
    """A checkpoint that the run has deleted since an earlier call stays listed, outside the history."""
    listed: dict[int, dict[str, Any]] = {}
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        for each in orjson.loads((folder / CHECKPOINTS_FILE).read_bytes()):
            if (folder / each["folder"]).exists():
                listed[each["version"]] = each | {"superseded": True}
    for entry, path in written:
        place = {"folder": path.relative_to(folder).as_posix(), "files": _sizes(path)}
        listed[entry.version] = wire.plain(entry) | place
    return [listed[version] for version in sorted(listed)]


def _sizes(folder: Path) -> dict[str, int]:
    """By these, an import knows a copy that is not whole."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _check_own(folder: Path, about: dict[str, Any]) -> None:
    """The checkpoints that are there already must be this run's, and written in the same way."""
    if not folder.exists() or not any(folder.iterdir()):
        return
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        before = orjson.loads((folder / RUN_FILE).read_bytes())
        if (before["run"]["id"], before["written_with"]) == (about["run"]["id"], about["written_with"]):
            return
    raise InvalidRequest(
        f"{folder} holds something other than this run, written with these options; name an empty folder"
    )


def _move_if_elsewhere(folder: Path, place: Path) -> None:
    """A checkpoint that an earlier call wrote may have been superseded since, or have come back."""
    for other in (folder / place.name, folder / "superseded" / place.name):
        if other.exists() and not place.exists():
            place.parent.mkdir(exist_ok=True)
            os.rename(other, place)


def _replace(path: Path, parts: Iterable[bytes]) -> None:
    with contextlib.closing(StagedFolder(path.parent, [path.name], overwrite=True)) as staged:
        with staged.draft(path.name).open("wb") as file:
            file.writelines(parts)
        staged.publish()
