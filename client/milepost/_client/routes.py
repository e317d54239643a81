"""One typed method for each route of the service and of a run. `projects.py` has a project's."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote

import orjson

from milepost._client.job import Job
from milepost._client.transport import Transport
from milepost.errors import RecorderError
from milepost_core.format.chunk import FORMATS
from milepost_core.protocol import wire
from milepost_core.protocol.aliases import Alias, AliasName
from milepost_core.protocol.catalog import (
    VISITOR,
    Attempt,
    Entry,
    EntryDetail,
    Heartbeat,
    HeartbeatReply,
    Lease,
    NewAttempt,
    Page,
    Project,
    ProjectStats,
    Prune,
    Quota,
    Run,
    RunChange,
    RunSettings,
    Selector,
    Stats,
    Verdict,
)
from milepost_core.protocol.fields import MAX_BATCH, Name, Version, printable, shortened
from milepost_core.protocol.following import EntryChange, NewEntries
from milepost_core.protocol.guards import Guards
from milepost_core.protocol.links import Link, NewLink
from milepost_core.protocol.references import Address, parse_alias, parse_checkpoint
from milepost_core.protocol.telemetry import Analysis, Thresholds
from milepost_core.protocol.uploads import (
    ChunkList,
    Commit,
    Confirmation,
    Confirmed,
    Locations,
    NewObject,
    NewObjects,
    Offer,
    OfferReply,
    Part,
    PartCommit,
    PartFailure,
    Progress,
    SignedPuts,
    Upload,
)

_T = TypeVar("_T")
_PAGE_POINTS = 50_000
_REASON_CHARACTERS = 4000


class ServiceClient(Transport):
    def run(self, address: Address, job: Job | None = None) -> "RunClient":
        """Without a job, its requests say nothing about who sends them."""
        client = object.__new__(RunClient)
        vars(client).update(vars(self), address=address, job=job)
        return client

    def checkpoint(self, name: str) -> tuple["RunClient", Selector]:
        """Where a name such as `project/run@12` leads. For `project@alias`, it asks the service."""
        if alias := parse_alias(name):
            name = self._call(Alias, "GET", alias_path(*alias)).checkpoint
        address, selector = parse_checkpoint(name)
        return self.run(address), selector

    def projects(self) -> Iterator[Project]:
        return self._pages(Project, "/v1/projects")

    def project_stats(self, project: str) -> ProjectStats:
        return self._call(ProjectStats, "GET", f"{project_path(project)}/stats")

    def set_quota(self, project: str, quota: Quota) -> None:
        self._request("PUT", f"{project_path(project)}/quota", quota)

    def issue_ticket(self) -> str:
        return self._call(dict[str, str], "POST", "/ui/tickets")["ticket"]


class RunClient(ServiceClient):
    address: Address
    job: Job | None

    def checkpoint(self, name: str) -> tuple["RunClient", Selector]:
        other, selector = super().checkpoint(name)
        return self if other.address == self.address else other, selector

    def as_visitor(self, run_id: str | None = None) -> "RunClient":
        """For writes that say nothing about who holds the run, such as those of another job's spool."""
        return self.run(self.address, Job(VISITOR, self.job.run_id if self.job else run_id))

    # The run and its timeline.

    def open(self, wanted: RunSettings | None = None) -> Run:
        return self._call(Run, "PUT", self._path, wanted)

    def info(self) -> Run:
        return self._call(Run, "GET", self._path)

    def change(self, wanted: RunChange) -> None:
        self._request("PATCH", self._path, wanted)

    def delete(self, force: bool) -> None:
        self._delete(self._path, force=force)

    def heartbeat(self, beat: Heartbeat) -> HeartbeatReply:
        return self._call(HeartbeatReply, "POST", f"{self._path}/heartbeat", beat)

    def forks(self) -> Iterator[Run]:
        return self._pages(Run, f"{self._path}/forks")

    def release(self) -> None:
        self._delete(f"{self._path}/holder")

    def start_attempt(self, wanted: NewAttempt) -> Attempt:
        return self._call(Attempt, "POST", f"{self._path}/attempts", wanted)

    def attempts(self) -> Iterator[Attempt]:
        return self._pages(Attempt, f"{self._path}/attempts")

    def prune(self, wanted: Prune) -> list[Verdict]:
        return self._call(Page[Verdict], "POST", f"{self._path}/prune", wanted).items

    def stats(self) -> Stats:
        return self._call(Stats, "GET", f"{self._path}/stats")

    # Entries.

    def entries(self, newest_first: bool = False, page: int = MAX_BATCH, **filters: Any) -> Iterator[Entry]:
        order = "newest" if newest_first else None
        return self._pages(Entry, f"{self._path}/checkpoints", page, order=order, **filters)

    def find(self, selector: Selector, tensor_names: bool = False) -> EntryDetail:
        filters = dict(vars(selector))
        version, best = filters.pop("version"), filters.pop("best")
        path = f"{self._path}/checkpoints/{version or ('best' if best else 'latest')}"
        return self._call(EntryDetail, "GET", path, tensor_names=tensor_names, **filters)

    def guards(self, version: int) -> Guards:
        return self._call(Guards, "GET", f"{self._entry(version)}/guards")

    def delete_entry(self, version: int, force: bool = False) -> None:
        self._delete(self._entry(version), force=force)

    def update(self, version: int, wanted: EntryChange) -> Entry:
        return self._call(Entry, "PATCH", self._entry(version), wanted)

    def tag(self, version: int, tag: str, move: bool) -> Entry:
        return self._call(Entry, "PUT", f"{self._entry(version)}/tags/{_name(tag, 'tag')}", move=move)

    def untag(self, version: int, tag: str) -> Entry:
        return self._call(Entry, "DELETE", f"{self._entry(version)}/tags/{_name(tag, 'tag')}")

    def follow(
        self, name: str | None, after: int, follower: str | None, limit: int, wait_secs: float = 0
    ) -> NewEntries:
        """With a follower's id, it also takes or renews that follower's hold."""
        method, path = ("PUT", f"followers/{follower}") if follower else ("GET", "follow")
        query = {"name": name, "after": after, "limit": limit, "wait_secs": wait_secs}
        return self.waiting(wait_secs)._call(NewEntries, method, f"{self._path}/{path}", **query)

    def release_hold(self, follower: str) -> None:
        self._delete(f"{self._path}/followers/{follower}")

    # Saving.

    def open_upload(self, upload: str) -> Upload:
        """Opening it again renews its lease."""
        return self._call(Upload, "PUT", f"{self._path}/uploads/{upload}")

    def offer(self, upload: str, offer: Offer, part: int | None = None) -> OfferReply:
        return self._call(OfferReply, "POST", f"{self._path}/uploads/{upload}/offers", offer, part=part)

    def sign_puts(self, upload: str, objects: list[NewObject], part: int | None = None) -> SignedPuts:
        return self._call(
            SignedPuts, "POST", f"{self._path}/uploads/{upload}/urls", NewObjects(objects), part=part
        )

    def confirm(self, upload: str, ids: list[str]) -> Confirmed:
        return self._call(
            Confirmed, "POST", f"{self._path}/uploads/{upload}/confirmations", Confirmation(ids)
        )

    def commit(self, upload: str, wanted: Commit) -> Entry:
        return self._call(Entry, "POST", f"{self._path}/uploads/{upload}/commit", wanted)

    def commit_part(self, upload: str, part: Part, wanted: Commit) -> Progress:
        body = PartCommit(**vars(wanted), count=part.count)
        return self._call(Progress, "PUT", f"{self._path}/uploads/{upload}/parts/{part.number}", body)

    def parts(self, upload: str) -> Progress:
        return self._call(Progress, "GET", f"{self._path}/uploads/{upload}/parts")

    def give_up(self, upload: str, reason: str) -> None:
        body = PartFailure(shortened(printable(reason), _REASON_CHARACTERS))
        self._request("POST", f"{self._path}/uploads/{upload}/failure", body)

    def abort(self, upload: str) -> None:
        self._delete(f"{self._path}/uploads/{upload}")

    # Loading.

    def take_lease(self, selector: Selector) -> Lease:
        return self._call(Lease, "POST", f"{self._path}/leases", selector, format=max(FORMATS))

    def link(self, version: int, wanted: NewLink) -> Link:
        made = self._call(Link, "POST", f"{self._entry(version)}/links", wanted)
        return Link(f"{self.url}/{made.path}", made.path, made.expires_at)

    def renew_lease(self, lease: str) -> None:
        self._request("PUT", f"{project_path(self.address.project)}/leases/{lease}")

    def end_lease(self, lease: str) -> None:
        self._delete(f"{project_path(self.address.project)}/leases/{lease}")

    def sign_gets(self, digests: list[str]) -> Locations:
        return self._call(
            Locations,
            "POST",
            f"{project_path(self.address.project)}/chunks/urls",
            ChunkList(digests, list(FORMATS)),
        )

    def inspect_chunk(self, digest: str) -> None:
        self._request("POST", f"{project_path(self.address.project)}/chunks/{digest}/inspection")

    # Telemetry.

    def log(self, kind: str, body: Any, attempt: int | None) -> None:
        """`kind` is "steps", "metrics" or "messages"; or empty, for a change of the config."""
        method, path = ("POST", f"{self._path}/{kind}") if kind else ("PATCH", self._path)
        self._request(method, path, orjson.dumps(body), attempt=attempt)

    def steps(self, row: type[_T], attempt: int | None = None, points: int | None = None) -> Iterator[_T]:
        return self._pages(row, f"{self._path}/steps", _PAGE_POINTS, attempt=attempt, points=points)

    def metric_names(self) -> Iterator[str]:
        return self._pages(str, f"{self._path}/metrics")

    def metric(
        self, row: type[_T], name: str, attempt: int | None = None, points: int | None = None
    ) -> Iterator[_T]:
        return self._pages(
            row, f"{self._path}/metrics/values", _PAGE_POINTS, name=name, attempt=attempt, points=points
        )

    def messages(self, row: type[_T]) -> Iterator[_T]:
        return self._pages(row, f"{self._path}/messages")

    def analysis(self, thresholds: Thresholds) -> Analysis:
        return self._call(Analysis, "GET", f"{self._path}/steps/analysis", **vars(thresholds))

    @contextlib.contextmanager
    def renewing(self, renew: Callable[["RunClient"], object], lease_secs: float) -> Iterator[None]:
        """Keep a lease alive during the block. If it lapses all the same, the transfer finds that out."""
        over = threading.Event()

        def keep_renewing() -> None:
            while not over.wait(max(lease_secs / 4, 0.1)):
                with contextlib.suppress(RecorderError):
                    renew(self.briefly())

        with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
            threading.Thread(target=keep_renewing, name="milepost-lease", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    @property
    def _path(self) -> str:
        return f"{project_path(self.address.project)}/runs/{quote(self.address.run, safe='')}"

    def _entry(self, version: int) -> str:
        return f"{self._path}/checkpoints/{wire.parse(Version, version, 'version')}"

    def _headers(self, path: str) -> dict[str, str]:
        return self.job.headers() if self.job and f"{path}/".startswith(f"{self._path}/") else {}


def project_path(name: str) -> str:
    return f"/v1/projects/{_name(name, 'the project')}"


def alias_path(project: str, alias: str) -> str:
    return f"{project_path(project)}/aliases/{quote(wire.parse(AliasName, alias, 'the alias'), safe='')}"


def _name(name: str, what: str) -> str:
    return quote(wire.parse(Name, name, what), safe="")
