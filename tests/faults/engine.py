"""Has a client act while one fault strikes, lets things settle, and puts the result before the judge.

The seed fixes the faults and the choices of action. The order in which processes run is the machine's.
"""

import collections
import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tests.faults import contents, stages
from tests.faults.company import SCENES, Company
from tests.faults.injection import Injection
from tests.faults.model import LEAKED, LOST, UNEXPECTED, WRONG, Model
from tests.faults.world import World

# A fault may miss: a disk that is full has room for a write in place, or an action skips the stage.
_TRIES = 4
_FAULTS_A_SCENE = 5
_COLLECTION_SECS = 3


@dataclass
class Report:
    hits: list = field(default_factory=list)
    complaints: list = field(default_factory=list)
    seen: collections.Counter = field(default_factory=collections.Counter)


def run(folder, seed, plans, tell=print):
    """Each plan is a backend and its faults, and gets an installation of its own. They run side by side.

    `tell` is given each complaint as it arises, and now and then how far a plan has come.
    """

    def run_one(number, plan):
        (home := folder / str(number)).mkdir()
        with contextlib.closing(World(home, plan[0])) as world:
            return _Trial(world, random.Random(f"{seed}/{number}"), tell).run(plan[1], stopped)

    total, stopped = Report(), threading.Event()
    with ThreadPoolExecutor(len(plans)) as pool, contextlib.ExitStack() as stack:
        stack.callback(stopped.set)  # so that Ctrl-C leaves no server and no mount behind
        for report in pool.map(run_one, itertools.count(), plans):
            total.hits += report.hits
            total.complaints += report.complaints
            total.seen += report.seen
    return total


class _Trial:
    def __init__(self, world, random, tell):
        self._world, self._random, self._tell = world, random, tell
        self._model, self._steps, self._report = Model(), itertools.count(1), Report()
        self._company = Company(world, self._model, random, self._step_to_save)
        self._scenes, self._planned = itertools.cycle(SCENES), []

    def run(self, faults, stopped):
        world, model = self._world, self._model
        for number, fault in enumerate(faults, 1):
            if stopped.is_set():
                return None
            if any(self._strike(fault) for _ in range(_TRIES)):
                self._report.hits.append(fault)
            self._file_complaints(fault)
            if number % _FAULTS_A_SCENE == 0:
                self._play(next(self._scenes))
            if number % 50 == 0:
                self._tell(f"{number} of {len(faults)} on one installation")
        self._check_loads(model.kept())
        self._check_telemetry()
        for path in world.client_disk.folder.glob("spool/*/[0-9]*.*"):
            if path.suffix != ".draft":
                model.complain(UNEXPECTED, f"{path.name} is still in the spool")
        if not world.history_can_be_recovered():
            model.complain(LOST, "the store's copy of the telemetry is not what the service has")
        for key in world.delete_everything():
            model.complain(LEAKED, key)
        self._file_complaints("the end")
        self._report.seen = model.seen
        return self._report

    def _file_complaints(self, when):
        for kind, text in self._model.complaints:
            self._report.complaints.append((kind, text))
            self._tell(f"{kind}, at {when}: {text}")
        self._model.complaints.clear()

    def _play(self, scene):
        self._prepare("resume")
        self._act("resume")
        self._company.play(scene)
        self._check_telemetry()
        self._file_complaints(scene)

    def _step_to_save(self):
        """Now and then the steps go backward, for longer than the last few checkpoints reach."""
        if not self._planned:
            self._planned = [
                next(self._steps) for _ in range(self._random.choice([1] * 7 + [contents.KEEP_LAST + 2]))
            ]
        return self._planned.pop()

    def _prepare(self, action):
        for _ in range(contents.KEEP_LAST):
            if needed := self._lacking(action):
                self._act(needed)

    def _strike(self, fault):
        action = self._random.choice(stages.ACTIONS[fault.stage])
        self._prepare(action)
        injection = Injection(self._world, fault, random.Random(self._random.random()))
        self._act(action, fault, injection)
        return injection.hit.is_set()

    def _lacking(self, action):
        """The save that must come first, if this action has nothing to work on."""
        names = [self._model.entries[version].name for version in self._model.kept()]
        if len(names) < 2 or (action == "resume" and names[-1] != "state"):
            return "save"
        return "upload" if action == "download" and "file" not in names else None

    def _choose(self, action):
        """The action's arguments, and for a tag or a delete what it would make of the entries."""
        model, choose = self._model, self._random.choice
        kept = model.kept()
        match action:
            case "save" | "save_in_background" | "upload" | "save_and_stop" | "purge_save_and_stop":
                count = 2 if action in ("save_in_background", "purge_save_and_stop") else 1
                steps = [self._step_to_save() for _ in range(count)]
                for step in steps:
                    model.offer(step, "file" if action == "upload" else "state")
                return steps, None
            case "log":
                return [next(self._steps) for _ in range(contents.STEPS_PER_LOG)], None
            case "load":
                return [version := choose(kept), model.entries[version].name], None
            case "download":
                return [choose([each for each in kept if model.entries[each].name == "file"])], None
            case "tag":
                return [version := choose(kept), tag := choose("ab"), True], model.tagged(version, tag)
            case "untag":
                version = choose([each for each in kept if model.entries[each].tags] or kept)
                tag = min(model.entries[version].tags, default="a")
                return [version, tag], model.tagged(version, tag, on=False)
            case "delete":
                return [version := choose([kept[0], choose(kept)]), True], model.without(version)
        return [], None

    def _act(self, action, fault=None, injection=None):
        world, model = self._world, self._model
        arguments, changed = self._choose(action)
        with injection or contextlib.nullcontext():
            events, end = world.client.ask(action, *arguments)
            if fault and fault.stage in stages.COLLECTION:
                injection.hit.wait(_COLLECTION_SECS)
        if injection:
            injection.note(events)
        for event in events:
            if "saved" in event:
                model.acknowledge(event["step"], event["saved"])
            elif "loaded" in event:
                version = max(model.entries) if action == "resume" else arguments[0]
                model.check_load(version, event["loaded"])
                if event.get("version", version) != version:
                    model.complain(WRONG, f"it resumed from {event['version']}, not {version}")
        # Retention may take an entry between the try that untagged it and the one that gets an answer.
        if action == "untag" and end.get("error") == "CheckpointNotFound" and injection.hit.is_set():
            end = {"done": True}
        if not end["done"] or (fault and fault.kind == "kill client"):
            self._start_again(action, fault, end)
        new = model.check_listing(world.listed("/checkpoints"), changed, end["done"])
        for step in (event["spooled"] for event in events if "spooled" in event):
            if step not in [saved.step for saved in model.entries.values()]:
                self._check_overtaken(step)
        kept = model.kept()
        # The oldest has had the most time to lose a chunk to collection.
        self._check_loads({*new, *kept[: self._random.random() < 0.4]} & set(kept))
        if action == "resume":
            model.resume(end["done"])
        elif action == "log":
            model.log(arguments, end["done"])
            self._check_telemetry()

    def _check_overtaken(self, step):
        """A spooled save is superseded by a higher step that arrived after its job last heard of the run."""
        model = self._model
        newest = model.entries[max(model.entries)]
        found = self._world.listed(f"/checkpoints?superseded=true&step={step}")
        if not (found and newest.step > step and newest.name == "file"):
            model.complain(LOST, f"step {step} was in the spool, and is not after {newest}: {found}")
            return
        model.seen["overtaken"] += 1
        events, _ = self._world.auditor.ask("load", found[0]["version"], "state")
        model.check_superseded_load(step, next((each["loaded"] for each in events if "loaded" in each), None))

    def _start_again(self, action, fault, end):
        """As a scheduler would after a job has died. The new process sends what is in the spool."""
        fitting = {"kill client": "Killed", "stop client": "Killed", "full disk, client": "SpoolFull"}.get(
            fault and fault.kind
        )
        if end.get("error") == "ServiceUnavailable" and fault:
            self._model.seen["gave up"] += 1
        elif end.get("error") not in (None, fitting):
            self._model.complain(UNEXPECTED, f"{action} ended in {end}")
        self._world.client.close()
        if not (end := self._world.client.ask("send_spool")[1])["done"]:
            self._model.complain(UNEXPECTED, f"sending the spool ended in {end}")

    def _check_loads(self, versions):
        for version in sorted(versions):
            events, end = self._world.auditor.ask("load", version, self._model.entries[version].name)
            if end["done"]:
                self._model.check_load(version, next(each["loaded"] for each in events if "loaded" in each))
            else:
                self._model.complain(LOST, f"version {version} does not load: {end}")

    def _check_telemetry(self):
        listed = self._world.listed
        rates = listed("/metrics/values?name=rate") if listed("/metrics") else []
        self._model.check_telemetry(listed("/steps"), rates, [each["text"] for each in listed("/messages")])
