"""The judge: what a run must hold, given what was asked and what was acknowledged.

It shares no code with the product. What was asked and not acknowledged may have happened or not, but
only whole and only once; the first listing afterwards settles which.
"""

import collections
from dataclasses import dataclass, replace

from tests.faults import contents

LOST, WRONG, LEAKED, SIDELINED, UNEXPECTED = "lost", "wrong", "leaked", "sidelined", "unexpected"


@dataclass(frozen=True)
class Saved:
    step: int
    name: str
    tags: frozenset

    @property
    def fingerprint(self):
        return contents.fingerprint((contents.state if self.name == "state" else contents.file)(self.step))


class Model:
    def __init__(self):
        self.entries, self.complaints, self.seen = {}, [], collections.Counter()
        self._offered, self._highest = {}, 0
        # For each kind of telemetry, the steps that may be there and those that must.
        self._logged = {what: (set(), set()) for what in ("record", "metric", "message")}

    def complain(self, kind, text):
        self.complaints.append((kind, text))

    def kept(self):
        """The versions that retention may not take."""
        ruled = {*sorted(self.entries)[-contents.KEEP_LAST :], *self.best_and_highest()}
        return [version for version, saved in sorted(self.entries.items()) if saved.tags or version in ruled]

    def best_and_highest(self):
        steps = {version: saved.step for version, saved in self.entries.items()}
        best = min(steps, key=lambda version: contents.loss(steps[version]), default=None)
        return best, max(steps, key=steps.get, default=None)

    def offer(self, step, name):
        self._offered[step] = Saved(step, name, frozenset(contents.first_tags(step)))

    def acknowledge(self, step, entry):
        self.seen["acknowledged"] += 1
        self.seen["deltas"] += entry["delta_from"] is not None
        self._admit(step, entry)

    def tagged(self, version, tag, on=True):
        """The entries as they would be with the tag moved to this version, or taken off it."""
        return {
            each: replace(saved, tags=saved.tags - {tag} | ({tag} if on and each == version else set()))
            if on or each == version
            else saved
            for each, saved in self.entries.items()
        }

    def without(self, version):
        return {each: saved for each, saved in self.entries.items() if each != version}

    def check_listing(self, listing, changed=None, acknowledged=True):
        """`changed` is what a tag or a delete would make of the entries. Returns the new versions."""
        listed = {entry["version"]: entry for entry in listing}
        if len(listed) < len(listing):
            self.complain(WRONG, f"a version is doubled: {[entry['version'] for entry in listing]}")
        for version in sorted(listed.keys() - self.entries.keys()):
            self._admit(listed[version]["step"], listed[version])
        new = [version for version in self.entries if version > self._highest]
        outcomes = [self.entries] if changed is None else [changed] + [self.entries] * (not acknowledged)
        outcome = min(outcomes, key=lambda each: len(list(self._differences(each, listed))))
        self.complaints += self._differences(outcome, listed)
        self.seen["taken by retention"] += len(outcome.keys() - listed.keys())
        self._highest = max([self._highest, *self.entries])
        self.entries = {version: saved for version, saved in outcome.items() if version in listed}
        last = sorted(self.entries)[-contents.KEEP_LAST :]
        for what, version in zip(("best", "highest"), self.best_and_highest(), strict=True):
            self.seen[f"{what} spared"] += bool(new) and version not in last
        return [version for version in new if version in self.entries]

    def check_load(self, version, fingerprint):
        self.seen["loads"] += 1
        if fingerprint != self.entries[version].fingerprint:
            self.complain(WRONG, f"version {version} loaded as something else")

    def check_superseded_load(self, step, fingerprint):
        self.seen["loads"] += 1
        if fingerprint != Saved(step, "state", frozenset()).fingerprint:
            self.complain(WRONG, f"the superseded save of step {step} loaded as something else")

    def rewind(self, version):
        self.entries = {each: saved for each, saved in self.entries.items() if each <= version}
        self.resume(acknowledged=True)

    def log(self, steps, acknowledged):
        for allowed, required in self._logged.values():
            allowed.update(steps)
            required.update(steps if acknowledged else ())

    def resume(self, acknowledged):
        """What was logged after the latest checkpoint leaves the history, except for messages."""
        for allowed, required in (self._logged["record"], self._logged["metric"]):
            later = {step for step in allowed if step > self.entries[max(self.entries)].step}
            required -= later
            allowed -= later if acknowledged else set()

    def check_telemetry(self, records, rates, messages):
        records = [{key: value for key, value in each.items() if value is not None} for each in records]
        for what, found, expected in [
            ("record", records, contents.telemetry),
            ("metric", rates, lambda step: {"step": step, "value": 1 / step}),
            ("message", messages, "step {}".format),
        ]:
            allowed, required = self._logged[what]
            steps = {repr(expected(step)): step for step in allowed}
            there = [steps.get(repr(each)) for each in found]
            if None in there or len(set(there)) < len(there):
                self.complain(WRONG, f"a {what} is doubled, or was never logged")
            if missing := required - set(there):
                self.complain(LOST, f"the {what}s of steps {sorted(missing)} are gone")

    def _admit(self, step, entry):
        version, saved = entry["version"], self._offered.pop(step, None)
        if saved is None or version <= self._highest or version in self.entries:
            self.complain(WRONG, f"a save that was never made, was made twice, or reuses a version: {entry}")
        else:
            self.entries[version] = saved
            self.complaints += _mislabelled(saved, entry)

    def _differences(self, outcome, listed):
        for version, saved in outcome.items():
            if version in listed:
                yield from _mislabelled(saved, listed[version])
            elif saved.tags or sum(other > version for other in self.entries) < contents.KEEP_LAST:
                yield LOST, f"version {version} is gone"
            elif version in self.best_and_highest():
                yield LOST, f"version {version}, the best or the one at the highest step, is gone"
        for version in listed.keys() & (self.entries.keys() - outcome.keys()):
            yield WRONG, f"version {version} was deleted, and is still there"


def _mislabelled(saved, entry):
    expected = contents.labels(saved.step, saved.name) | {"tags": sorted(saved.tags), "damaged": False}
    if (found := {key: entry[key] for key in expected}) != expected:
        yield WRONG, f"version {entry['version']} has {found}, not {expected}"
