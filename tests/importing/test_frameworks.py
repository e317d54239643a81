"""What the real frameworks leave on a disk is imported, and they go on from it."""

import pytest

from milepost import RemoteCheckpointRecorder
from milepost._importing import import_run
from tests.integrations.test_lightning import bits, job
from tests.integrations.test_lightning import pytestmark as lightning_warnings
from tests.integrations.test_trainer import job as trainer_job

__all__ = ["job", "trainer_job"]

pytestmark = [lightning_warnings, pytest.mark.slow]


def test_the_trainer_resumes_from_its_imported_folders(trainer_job, open_run, project, tmp_path):
    job = trainer_job
    options = job.BEST | {"save_total_limit": None}
    whole = job.trainer(None, tmp_path / "whole", **options)
    whole.train()
    stop = job.at_step(9, lambda: setattr(first.control, "should_training_stop", True))
    first = job.trainer(None, tmp_path / "old", stop, **options, report_to="tensorboard")
    first.train()
    first.model.save_pretrained(tmp_path / "old", max_shard_size="2KB")
    report = import_run(tmp_path / "old", f"{project}/run")
    assert (report.warnings, report.skipped) == ([], [])

    recorder = RemoteCheckpointRecorder(run := open_run())
    assert [(each.name, each.step) for each in recorder.entries()] == [
        *((f"checkpoint-{step}", step) for step in (3, 6, 9)),
        ("old", None),
    ]
    assert recorder.entry(best=("eval_score", "min")).step == 6
    assert [name for name in run.metrics() if "/" in name] == []
    resumed = job.train(job.trainer(run, tmp_path / "new", **options))
    assert [each["loss"] for each in resumed.state.log_history if "loss" in each] == [
        each["loss"] for each in whole.state.log_history if "loss" in each
    ]
    assert [record.step for record in run.steps()] == list(range(1, 13))


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_lightning_resumes_from_its_imported_files(job, open_run, project, tmp_path):
    def net():
        return job.Net(odd=None, activation=None)

    whole, loggers = net(), job.lightning.pytorch.loggers
    job.trainer(None, enable_checkpointing=False).fit(whole, job.data(), job.data(1))
    both = [loggers.CSVLogger("old", version=0), loggers.TensorBoardLogger("old", version=0)]
    saver = job.ModelCheckpoint(save_top_k=-1, save_last=True)
    job.trainer(None, saver, logger=both, max_epochs=4).fit(net(), job.data(), job.data(1))
    assert import_run("old", f"{project}/run").warnings == []

    recorder = RemoteCheckpointRecorder(run := open_run())
    scores = [(each.step, each.metrics["score"]) for each in recorder.entries()]
    assert scores == [(3, 5), (6, 1), (9, 4), (12, 3), (12, 3)]
    assert recorder.entry(best=("score", "min")).name == "epoch=1-step=6.ckpt"
    assert (run.metrics().keys(), run.analyze().loss_metric) == (
        {"epoch", "score", "train_loss"},
        "train_loss",
    )
    resumed = job.fit(job.trainer(run), net())
    assert (len(resumed.losses), bits(resumed.state_dict())) == (6, bits(whole.state_dict()))
