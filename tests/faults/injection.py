"""The faults, and how each is brought about."""

import contextlib
import dataclasses
import itertools
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.faults import stages
from tests.faults.stages import API, COLLECTION, SAVE, SERVICE_TO_STORE, SIGNED
from tests.faults.world import RETRY_SECS, URL_SECS
from tests.rig.relay import BUSY, Call

_STORE = SIGNED + SERVICE_TO_STORE
_ANYWHERE = [*API, *SIGNED, "commit in SQL", "retention", *(s for s in SERVICE_TO_STORE if s != "sweep")]
_API_SENDS = [stage for stage in API if stage not in ("open", "tag", "delete", "download")]
_API_ANSWERS = [stage for stage in API if stage not in ("telemetry", "delete")]

_LASTS_SECS = {"busy": 1, "crawl": 1.5, "silence": 3}

# Each kind of fault, and the stages at which it can strike.
KINDS = {
    "kill client": [*SAVE, "commit in SQL", "lease", "get", "attempt", "telemetry", "upload"],
    "kill service": _ANYWHERE,
    "kill service, collecting": COLLECTION,
    "restart PostgreSQL": _ANYWHERE + COLLECTION,
    "restart store": [*SAVE, "get", *SERVICE_TO_STORE],
    **{f"{harm}, service": API for harm in ("reset", "stall", "lose reply")},
    **{f"{harm}, store": _STORE for harm in ("reset", "stall", "lose reply")},
    **{f"{harm} request, service": _API_SENDS for harm in ("truncate", "flip")},
    **{
        f"{harm} request, store": ["put", "manifest", "write object", "write record", "sweep"]
        for harm in ("truncate", "flip")
    },
    "truncate reply, service": _API_ANSWERS,
    # A plain download is a stream, and comes with no digest to check it by.
    "flip reply, service": [stage for stage in _API_ANSWERS if stage != "download"],
    **{f"{harm} reply, store": ["get", "read object"] for harm in ("truncate", "flip")},
    "full disk, client": ["cache", "spool"],
    "full disk, service": [*SAVE, "upload", "telemetry", "tag", "delete", "lease"],
    "expire URL": SIGNED,
    **{f"{harm}, service": API for harm in ("busy", "crawl", "silence")},
    **{f"{harm}, store": _STORE for harm in ("busy", "crawl", "silence")},
    "late reset, store": SIGNED,
    # The job is told to stop while the service is silent, and is killed once its save is in the spool.
    "stop client": ["stop", "stop after a purge"],
    "filled disk, service": ["lease", "download", "delete"],
}


@dataclass(frozen=True)
class Fault:
    """`after` is for a kill or a restart: the request has been carried out, and its answer is on the way."""

    kind: str
    stage: str
    after: bool = False

    def suits(self, backend):
        if backend == "postgres-minio" and self.kind == "filled disk, service":
            return False
        if backend == "postgres-minio":
            return self.kind != "full disk, service" or self.stage == "upload"
        return not self.kind.startswith("restart") and self.stage not in [*SERVICE_TO_STORE, *stages.SQL]


class Injection:
    """While it is entered, the fault waits for its stage. It strikes once, and `hit` says that it has."""

    def __init__(self, world, fault, random):
        self._world, self._fault, self._random = world, fault, random
        self._harm = fault.kind.partition(",")[0]
        self.hit, self._striking = threading.Event(), threading.Lock()
        self._stack, self._restarts = contextlib.ExitStack(), []
        # For a fault that lasts: the link that it is on, and until when.
        self._link, self._until, self._over = None, 0, threading.Event()

    def __enter__(self):
        world = self._world
        self._supervisor = self._stack.enter_context(ThreadPoolExecutor(1))
        if self._fault.kind in ("full disk, client", "stop client"):
            world.client.ask("send_spool")  # so that it is running, and has opened the run
        if self._fault.kind == "full disk, client":
            self._stack.enter_context(world.client_disk.full(world.client.process.pid))
            if self._fault.stage == "spool":
                world.relays[-1].rule = lambda call: None
            return self
        if self._harm == "stop client":
            world.relays[-1].rule = lambda call: self._over.wait(60) and None
            self.hit.set()
            return self
        for relay in world.relays:
            relay.rule = self._on_call
        if self._fault.stage in stages.SQL:
            world.tap.on_statement = self._on_statement
        return self

    def __exit__(self, *_):
        self._over.set()
        for relay in self._world.relays:
            relay.rule = Call.forward
        if self._world.tap:
            self._world.tap.on_statement = lambda text: None
        self._striking.acquire()  # for good: nothing strikes from here on
        self._stack.close()
        for restart in self._restarts:
            restart.result()
        for relay in reversed(self._world.relays):
            relay.wait_until_idle()

    def note(self, events):
        """Only the client knows whether its full disk was in the way."""
        if self._fault.kind == "full disk, client" and re.search("SpoolFull|was not cached", str(events)):
            self.hit.set()

    @contextlib.contextmanager
    def _turn(self, applies):
        mine = applies and not self.hit.is_set() and self._striking.acquire(blocking=False)
        try:
            yield mine and not self.hit.is_set()
        finally:
            if mine:
                self._striking.release()

    def _on_statement(self, text):
        with self._turn(re.search(stages.SQL[self._fault.stage], text)) as mine:
            if mine:
                self._end_process()

    def _on_call(self, call):
        if call.target == self._link and time.monotonic() < self._until:
            return self._suffer(call)
        with self._turn(stages.of_call(call) == self._fault.stage) as mine:
            if mine and self._harm.startswith(("kill", "restart")):
                answer = call.forward() if self._fault.after else None
                self._end_process()
                if self._harm.startswith("kill"):
                    return None
                return answer if self._fault.after else call.forward()
            if mine:
                return self._disturb(call)
        return call.forward()

    def _end_process(self):
        world = self._world
        if self._harm == "kill client":
            world.client.process.kill()
        else:
            servers = {"restart PostgreSQL": world.postgres, "restart store": world.minio}
            server = servers.get(self._harm, world.service)
            # SIGQUIT ends all of PostgreSQL's processes at once, and it recovers as from a crash.
            server.stop(signal.SIGQUIT if server is world.postgres else signal.SIGKILL)
            self._restarts.append(self._supervisor.submit(server.start))
        self.hit.set()

    def _disturb(self, call):
        answer, hit = None, True
        match self._harm.split():
            case ["reset"]:
                pass
            case ["stall"]:
                call.wait_for_hang_up(RETRY_SECS + 1)
                if self._fault.stage not in SERVICE_TO_STORE:  # it arrives all the same, beside its retry
                    call.forward()
            case ["busy" | "crawl" | "silence"]:
                self._link, self._until = call.target, time.monotonic() + _LASTS_SECS[self._harm]
                self.hit.set()
                answer = BUSY if self._harm == "busy" else self._suffer(call)
            case ["late", "reset"]:
                time.sleep(2.1)
            case ["filled", "disk"]:
                with self._world.service_disk.full(self._world.service.process.pid):
                    answer = call.forward()
            case ["lose", "reply"]:
                hit = call.forward() is not None
            case [how, "request"]:
                call.body = self._damaged(call.body, how)
                answer = call.forward()
            case [how, "reply"]:
                answer = call.forward()
                if hit := bool(answer and answer.body):
                    answer.body = self._damaged(answer.body, how)
            case ["full", "disk"]:
                spare_bytes = self._random.choice([0, len(call.body) // 2])
                with self._world.service_disk.full(self._world.service.process.pid, spare_bytes):
                    answer = call.forward()
                hit = not answer or answer.status >= 500
            case ["expire", "URL"]:
                time.sleep(URL_SECS + 1.05)
                answer = call.forward()
                hit = bool(answer) and answer.status == 403
        if hit:
            self.hit.set()
        return answer

    def _suffer(self, call):
        """What becomes of every call on the link while the fault lasts."""
        if self._harm == "busy":
            return BUSY if self._random.random() < 0.5 else call.forward()
        if self._harm == "silence":
            self._over.wait(self._until - time.monotonic())
            return call.forward() if self._random.random() < 0.5 else None
        answer = call.forward()
        return answer and dataclasses.replace(answer, secs=0.5)

    def _damaged(self, body, how):
        at = self._random.randrange(len(body))
        if how == "truncate":
            return body[:at]
        bit = 1 << self._random.randrange(8)
        # In JSON, mostly a digit of a number: that still parses, and so does the most harm.
        numbers = re.finditer(rb"(?<=[:,[])[\d.]+(?=[],}])", body) if body[:1] in b"[{" else ()
        digits = [
            each for each in itertools.chain(*(range(*n.span()) for n in numbers)) if body[each] != ord(".")
        ]
        if digits and self._random.random() < 0.75:
            at, bit = self._random.choice(digits), 1
        return body[:at] + bytes([body[at] ^ bit]) + body[at + 1 :]
