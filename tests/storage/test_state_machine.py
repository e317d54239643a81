"""Drives the real client and service with random operations, against a model that is a dict."""

import contextlib
import functools
import itertools
import os
import time
import uuid
from dataclasses import dataclass, field
from unittest import mock

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from milepost import Conflict, ExperimentRun, RemoteCheckpointRecorder, Retention, ServiceUnavailable
from milepost_core.format.chunk import digest_of
from milepost_server.db import tables
from tests.storage.collector import EAGER, Collector, nudged, weights

# Few contents, so that saves often share chunks or differ a little.
CONTENTS = st.dictionaries(
    st.sampled_from("abc"), st.tuples(st.integers(0, 1), st.integers(0, 2)), min_size=1
)
PICK = st.integers(0, 100)
SCORE = st.none() | st.integers(0, 3)
SKEW = st.integers(-2, 2)


@functools.cache
def array_of(base, nudge):
    return nudged(weights(base, 70_000), nudge)


def arrays(content):
    return {name: array_of(*kind).copy() for name, kind in content.items()}


def as_bytes(state):
    return {name: array.tobytes() for name, array in state.items()}


def launch(name, **options):
    return RemoteCheckpointRecorder(ExperimentRun(name, **options), full_every=3, delta_threshold_bytes=0)


def skewed(days):
    return mock.patch.object(time, "time", lambda now=time.time: now() + 86400 * days)


def is_told_to_stop(recorder):
    recorder._connection.session().heartbeat.beat()
    return recorder.run.cancelled


@dataclass
class ModelRun:
    recorder: RemoteCheckpointRecorder
    cold: RemoteCheckpointRecorder
    contents: dict = field(default_factory=dict)
    tagged: set = field(default_factory=set)
    last_version: int = 0
    parent: tuple = (None, None)
    # The versions in the history, deleted ones too; and for each version, the history that it ends.
    line: list = field(default_factory=list)
    lines: dict = field(default_factory=dict)
    steps: dict = field(default_factory=dict)
    scores: dict = field(default_factory=dict)

    def history(self):
        return [version for version in self.line if version in self.contents]

    def add(self, content, step, score, line):
        """`line` is None for a save that no rewind is tried on."""
        version = self.last_version = self.last_version + 1
        self.contents[version], self.steps[version], self.scores[version] = content, step, score
        if line is not None:
            line.append(version)
            self.lines[version] = list(line)
        return version


class Catalogue(RuleBasedStateMachine):
    def __init__(self, collector, proxy):
        super().__init__()
        self.collector, self.runs, self.leases = collector, [], []
        self.proxy, self.counter = proxy, itertools.count(1)
        self.project = collector.begin(f"machine-{uuid.uuid4().hex[:12]}").project
        self.path = f"/v1/projects/{self.project}"

    def open(self, **options):
        name = f"{self.project}/run{len(self.runs)}"
        recorder = launch(name, **options)
        with mock.patch.dict(os.environ, MILEPOST_CACHE_DIR="/dev/null/empty"):
            self.runs.append(ModelRun(recorder, RemoteCheckpointRecorder(ExperimentRun(name, mode="read"))))
        return self.runs[-1]

    def everything(self):
        return [(run, version) for run in self.runs for version in run.contents]

    def guarded(self, run):
        forks = [fork for fork in self.runs if fork.parent[0] is run and not fork.last_version]
        return run.tagged | {fork.parent[1] for fork in forks} & run.contents.keys()

    def entry(self, pick):
        return self.everything()[pick % len(self.everything())]

    def request(self, method, run, route, body=None):
        path = f"{self.path}/runs/{run.recorder.run.name.partition('/')[2]}{route}"
        return self.collector.service.request(method, path, json=body).json()

    @initialize(content=CONTENTS)
    def start(self, content):
        self.open()
        self.save(0, [content], 2, False, 0)

    def record(self, run, recorder, content, line, score=None, backward=False):
        step = 10**6 + next(self.counter) * (-1 if backward else 1)
        entry = recorder.record(arrays(content), step=step, metrics={} if score is None else {"m": score})
        assert entry.version == run.add(content, step, score, line)
        return entry

    def resumed(self, run):
        """A new job that has resumed; None where that would need a fork's parent, which may be gone."""
        if not run.history() and run.parent[0]:
            return None
        recorder = launch(run.recorder.run.name)
        entry = recorder.resume({})
        assert (entry and entry.version) == (run.history() or [None])[-1]
        return recorder

    @rule(
        pick=PICK,
        contents=st.lists(CONTENTS, min_size=1, max_size=3),
        score=SCORE,
        backward=st.booleans(),
        days=SKEW,
    )
    def save(self, pick, contents, score, backward, days):
        run = self.runs[pick % len(self.runs)]
        with skewed(days):
            for content in contents:
                self.record(run, run.recorder, content, run.line, score, backward)

    @rule(pick=PICK, content=st.none() | CONTENTS, crashes=st.booleans())
    def visit(self, pick, content, crashes):
        run = self.runs[pick % len(self.runs)]
        with contextlib.suppress(OSError), (visitor := launch(run.recorder.run.name)).run:
            visitor.run.log_metrics(1, {"other": 1})
            if content:
                self.record(run, visitor, content, run.line)
            if crashes:
                raise OSError

    @rule(pick=PICK, content=CONTENTS, trains=st.booleans())
    def launch_again(self, pick, content, trains):
        run = self.runs[pick % len(self.runs)]
        if (second := self.resumed(run)) is None:
            return
        first, new_line = run.recorder, list(run.lines[run.history()[-1]] if run.history() else [])
        assert self.record(run, first, content, run.line).superseded
        assert not is_told_to_stop(first)
        if trains:
            run.recorder, run.line = second, new_line
            self.record(run, second, content, run.line)
            assert is_told_to_stop(first)
        (first if trains else second).run.finish()

    @precondition(lambda self: self.everything())
    @rule(pick=PICK, content=CONTENTS)
    def rewind_a_live_job(self, pick, content):
        run, version = self.entry(pick)
        if version not in run.lines:
            return
        self.request("POST", run, "/attempts", {"version": version})
        assert self.record(run, run.recorder, content, run.line).superseded
        assert is_told_to_stop(run.recorder)
        run.recorder.run.finish()
        assert run.cold.run.info().state == "cancelled"
        run.line = list(run.lines[version])
        run.recorder = self.resumed(run)

    @rule(pick=PICK, content=CONTENTS, days=SKEW, overtaken=st.booleans(), backward=st.booleans())
    def send_a_spool_late(self, pick, content, days, overtaken, backward):
        run = self.runs[pick % len(self.runs)]
        step = 10**6 + next(self.counter) * (-1 if backward else 1)
        with skewed(days), mock.patch.dict(os.environ, MILEPOST_RETRY_SECS="0"):
            cut_off = launch(run.recorder.run.name, url=self.proxy.url)
            self.proxy.go_down()
            cut_off.record_async(arrays(content), step=step)
            with pytest.raises(ServiceUnavailable):
                cut_off.run.finish()
            self.proxy.mend()
        if overtaken:
            run.recorder._connection.session().heartbeat.beat()
            self.record(run, run.recorder, content, run.line)
        launch(run.recorder.run.name).run.finish()
        run.add(content, step, None, None if overtaken else run.line)

    @precondition(lambda self: self.everything())
    @rule(pick=PICK, move=st.booleans())
    def tag(self, pick, move):
        run, version = self.entry(pick)
        run.recorder.tag(version, "keep", move=move)
        run.tagged = {version} if move else run.tagged | {version}

    @precondition(lambda self: self.everything() and len(self.runs) < 3)
    @rule(pick=PICK)
    def fork(self, pick):
        run, version = self.entry(pick)
        state = {}
        fork = self.open(parent=f"{run.recorder.run.name}@{version}")
        fork.parent = (run, version)
        fork.recorder.resume(state)
        assert as_bytes(state) == as_bytes(arrays(run.contents[version]))

    @precondition(lambda self: self.everything())
    @rule(pick=PICK, force=st.booleans())
    def delete(self, pick, force):
        run, version = self.entry(pick)
        refused = version in self.guarded(run) and not force
        with pytest.raises(Conflict) if refused else contextlib.nullcontext():
            run.recorder.delete(version, force=force)
        if not refused:
            del run.contents[version]
            run.tagged.discard(version)

    @rule(pick=PICK, count=st.integers(1, 2))
    def retain(self, pick, count):
        run = self.runs[pick % len(self.runs)]
        history = run.history()
        scored = [version for version in reversed(history) if run.scores[version] is not None]
        run.recorder.run.prune(Retention(keep_last=count, keep_best=1 if scored else None, metric="m"))
        kept = self.guarded(run) | set(history[-count:]) | (run.contents.keys() - history)
        kept |= {*sorted(scored, key=run.scores.get)[:1], *sorted(history, key=run.steps.get)[-1:]}
        run.contents = {version: run.contents[version] for version in sorted(kept)}

    @rule(content=CONTENTS)
    def abandon_an_upload(self, content):
        upload = f"/uploads/{uuid.uuid4().hex}"
        self.request("PUT", self.runs[0], upload)
        digests = [digest_of(data) for data in as_bytes(arrays(content)).values()]
        assert "missing" in self.request("POST", self.runs[0], f"{upload}/offers", {"digests": digests})

    @precondition(lambda self: self.everything())
    @rule(pick=PICK)
    def begin_a_load(self, pick):
        run, version = self.entry(pick)
        manifest = self.request("POST", run, "/leases", {"version": version})["manifest"]
        self.leases.append([manifest, *map(digest_of, as_bytes(arrays(run.contents[version])).values())])

    @rule()
    def expire_leases(self):
        self.collector.expire_leases()
        self.leases.clear()

    @rule()
    def collect(self):
        self.collector.collect()
        stored = {key.split("/")[1] for key in self.collector.objects()}
        assert {digest for lease in self.leases for digest in lease} <= stored
        self.load()

    @rule()
    def load(self):
        for run, version in self.everything():
            assert as_bytes(run.cold.load(version=version)) == as_bytes(arrays(run.contents[version]))

    @invariant()
    def the_lists_agree(self):
        for run in self.runs:
            listed = {entry.version: bool(entry.tags) for entry in run.cold.entries(superseded=True)}
            assert listed == {version: version in run.tagged for version in run.contents}
            assert [entry.version for entry in run.cold.entries()] == run.history()

    @invariant()
    def the_state_follows_the_trainer(self):
        for run in self.runs:
            assert (run.cold.run.info().state, is_told_to_stop(run.recorder)) == ("running", False)

    @invariant()
    def there_are_no_chains(self):
        bases = {row.digest: row.base for row in self.collector.rows(tables.objects) if row.chosen}
        assert all(bases[base] is None for base in bases.values() if base)

    def teardown(self):
        try:
            if self.runs:
                self.collect()
                for run, version in self.everything():
                    run.recorder.delete(version, force=True)
                self.expire_leases()
                self.collector.assert_nothing_is_left()
        finally:
            for run in self.runs:
                run.recorder.run.finish()
                run.cold.run.finish()


@pytest.mark.parametrize("backend", ["sqlite-folder", "postgres-folder"])
def test_every_listed_entry_loads_exactly_and_at_the_end_no_chunk_is_left(backend, new_service, new_proxy):
    examples = int(os.environ.get("STATE_MACHINE_EXAMPLES", 10))
    budget = settings(max_examples=examples, stateful_step_count=30, deadline=None, database=None)
    with contextlib.closing(Collector(new_service(backend, **EAGER), None)) as collector:
        proxy = new_proxy(collector.service.url)
        machine = seed(len(backend))(lambda: Catalogue(collector, proxy))
        run_state_machine_as_test(machine, settings=settings(budget, suppress_health_check=list(HealthCheck)))
