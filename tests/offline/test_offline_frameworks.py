"""The integrations have no code for being offline."""

import shutil
import signal

import pytest

from milepost import RemoteCheckpointRecorder, Retention
from tests.integrations import frugal
from tests.integrations.crashing import Crash, crash
from tests.offline.jobs import steps, sync

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:The '.*' does not have many workers",
        "ignore:.*LeafSpec.* is deprecated:FutureWarning",
        "ignore:[GT]PU available but not used",
    ),
]


@pytest.fixture(autouse=True)
def _offline_node(service, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("MILEPOST_MODE", "offline")
    monkeypatch.chdir(tmp_path)
    earlier = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, earlier)


def bits(model):
    return {name: tensor.numpy().tobytes() for name, tensor in model.state_dict().items()}


def test_the_trainer_crashes_is_sent_and_resumes(open_run):
    with frugal.importing("tests.integrations.trainer_job") as job:
        (unbroken := job.trainer(None, "local", **job.BEST)).train()
        with pytest.raises(Crash), open_run(retention=Retention(keep_last=1)) as run:
            job.train(job.trainer(run, "a", job.at_step(11, crash), **job.BEST))
        shutil.rmtree("a")
        sync()
        with open_run() as run:
            trainer = job.train(job.trainer(run, "b", **job.BEST))
    assert bits(trainer.model) == bits(unbroken.model)
    sync()
    stored = RemoteCheckpointRecorder(open_run(mode="read"))
    assert (stored.entry(tag="best_model").step, steps(stored)[-1]) == (6, 12)
    assert [each.step for each in stored.run.steps()] == list(range(1, 13))
    assert stored.run.info().state == "finished"


def test_lightning_crashes_is_sent_and_resumes(open_run, tmp_path):
    with frugal.importing("tests.integrations.lightning_job") as job:
        job.trainer(None, job.top_two(tmp_path / "local")).fit(local := job.Net(), job.data(), job.data(1))
        for step in (11, 14):
            with pytest.raises(Crash), open_run() as run:
                job.fit(job.trainer(run, job.top_two(tmp_path / "a"), job.at_step(step, crash)))
            sync()
        with open_run() as run:
            model = job.fit(trainer := job.trainer(run, job.top_two(tmp_path / "a")))
            assert bits(model) == bits(local)
            trainer.test(model, job.data(1), ckpt_path="best", verbose=False)
    sync()
    stored = RemoteCheckpointRecorder(open_run(mode="read"))
    assert sorted(each.name for each in stored.entries()) == sorted(
        path.name for path in (tmp_path / "local").iterdir()
    )
    assert [(each.step, each.loss) for each in stored.run.steps()] == list(enumerate(local.losses, 1))
