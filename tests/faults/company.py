"""What other processes and people do to the run between two faults, and what must follow from it."""

from tests.faults.model import SIDELINED, UNEXPECTED
from tests.faults.world import RUN


class Company:
    """Each scene begins just after the client has resumed, and so holds the run."""

    def __init__(self, world, model, random, next_step):
        self._world, self._model, self._random, self._next_step = world, model, random, next_step

    def play(self, scene):
        getattr(self, scene)()
        self._world.guest.close()
        self._model.seen[scene] += 1
        self._model.check_listing(self._world.listed("/checkpoints"))

    def visitor(self):
        self._ask(self._world.guest, "visit", self._random.random() < 0.5)
        self._expect_state("running", "lost")

    def idle_launch(self):
        self._ask(self._world.guest, "resume")
        step, entry = self._save(self._world.client)
        self._ask(self._world.guest, "finish")
        self._model.offer(step, "state")
        self._model.acknowledge(step, entry)
        self._expect_state("running", "lost")

    def second_launch(self):
        self._ask(self._world.guest, "resume")
        step, entry = self._save(self._world.guest)
        self._model.offer(step, "state")
        self._model.acknowledge(step, entry)
        self._see_the_client_off()
        self._expect_state("running", "lost")

    def rewind(self):
        version = self._model.kept()[-2:][0]
        self._world.insist("POST", f"{RUN}/attempts", {"version": version})
        self._model.rewind(version)
        self._see_the_client_off()
        self._expect_state("cancelled")

    def _see_the_client_off(self):
        client = self._world.client
        self._ask(client, "wait_until_cancelled")
        step, entry = self._save(client)
        if not entry["superseded"]:
            self._model.complain(SIDELINED, f"a displaced job's version {entry['version']} became the latest")
        (loaded,) = (
            each["loaded"]
            for each in self._ask(client, "load", entry["version"], "state")
            if "loaded" in each
        )
        self._model.check_superseded_load(step, loaded)
        self._ask(client, "finish")
        client.close()

    def _save(self, client):
        step = self._next_step()
        return step, next(each["saved"] for each in self._ask(client, "save", step) if "saved" in each)

    def _ask(self, client, *order):
        events, end = client.ask(*order)
        if not end["done"]:
            self._model.complain(UNEXPECTED, f"{order} ended in {end}")
        return events

    def _expect_state(self, *states):
        """A busy machine may let a short lease lapse, so a live job's run may also show as lost."""
        if (state := self._world.insist("GET", RUN).json()["state"]) not in states:
            self._model.complain(SIDELINED, f"the run is {state}, not {states[0]}")


SCENES = ("visitor", "idle_launch", "second_launch", "rewind")
