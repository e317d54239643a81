import importlib
import pickle
import runpy
import threading
import time

import pytest

from milepost import (
    CheckpointNotFound,
    DeserializeError,
    InvalidRequest,
    RecorderError,
    RemoteCheckpointRecorder,
    Retention,
    ServiceUnavailable,
    StepRecord,
)
from milepost_core.protocol.catalog import RunChange
from tests.frozen import promises
from tests.integrations import frugal
from tests.integrations.crashing import Crash, crash
from tests.rig.process import ROOT
from tests.rig.proxy import Reply

pytestmark = pytest.mark.filterwarnings(
    "ignore:The '.*' does not have many workers",
    "ignore:.*LeafSpec.* is deprecated:FutureWarning",
    "ignore:[GT]PU available but not used",
)


@pytest.fixture
def job(service, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with frugal.importing("tests.integrations.lightning_job") as module:
        yield module


def bits(state):
    return {name: tensor.numpy().tobytes() for name, tensor in state.items()}


def names(run):
    return sorted(entry.name for entry in RemoteCheckpointRecorder(run).entries())


def test_a_job_that_moves_twice_ends_as_one_on_a_local_disk_does(job, open_run, tmp_path, monkeypatch):
    local, saver = job.Net(), job.top_two(tmp_path / "local")
    job.trainer(None, saver, gradient_clip_val=1.0).fit(local, job.data(), job.data(1))
    monkeypatch.setattr(pickle, "Unpickler", None)
    monkeypatch.setattr("torch.save", None)

    def start(machine, *callbacks):
        monkeypatch.setenv("MILEPOST_CACHE_DIR", str(tmp_path / f"cache-{machine}"))
        with open_run() as run:
            trainer = job.trainer(run, job.top_two(tmp_path / machine), *callbacks, gradient_clip_val=1.0)
            return run, trainer, job.fit(trainer)

    for machine, step in [("a", 11), ("b", 14)]:
        with pytest.raises(Crash):
            start(machine, job.at_step(step, crash))
        assert open_run(mode="read").info().state == "failed"
    run, trainer, model = start("c")

    assert len(model.losses) == 6
    assert bits(model.state_dict()) == bits(local.state_dict())
    assert names(run) == sorted(path.name for path in (tmp_path / "local").iterdir())
    assert not list(tmp_path.glob("[abc]"))
    assert (run.info().state, run.info().attempt, run.info().config["width"]) == ("finished", 3, 8)
    assert [(each.step, each.loss) for each in run.steps()] == list(enumerate(local.losses, 1))
    assert run.metrics()["train_loss"] == dict(enumerate(local.losses, 1))
    assert run.metrics()["score"] == {3 * (epoch + 1): score for epoch, score in enumerate(job.SCORES)}

    # The best was saved two folders ago. Testing it starts no attempt.
    trainer.test(model, job.data(1), ckpt_path="best", verbose=False)
    best = RemoteCheckpointRecorder(run).load(best=("score", "min"))
    assert (best["global_step"], run.info().attempt) == (6, 3)
    assert bits(model.state_dict()) == bits(best["state_dict"])
    assert best["hyper_parameters"]["odd"] == job.ODD
    assert "tanh" in best["hyper_parameters"]["activation"]


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_each_optimizer_step_has_its_mean_loss_and_both_norms(job, open_run, algorithm):
    run = open_run()
    options = {"gradient_clip_val": 1.0, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
    model = job.fit(job.trainer(run, max_epochs=1, **options), batches=5)

    steps, losses = run.steps(), model.losses
    assert [each.step for each in steps] == [1, 2, 3]
    assert [each.loss for each in steps] == pytest.approx(
        [sum(losses[:2]) / 2, sum(losses[2:4]) / 2, losses[4]]
    )
    assert [each.grad_norm for each in steps] == pytest.approx(model.norms, rel=1e-5)
    assert [each.grad_norm_clipped for each in steps] == pytest.approx(model.clipped, rel=1e-5)
    assert model.clipped[0] < model.norms[0]


def test_the_logger_works_alone_and_with_manual_optimization(job, open_run):
    run, model = open_run(), job.Manual()
    job.trainer(run, max_epochs=1, plugins=[], enable_checkpointing=False).fit(model, job.data(), job.data(1))
    assert [(each.loss, each.grad_norm_clipped) for each in run.steps()] == [(x, None) for x in model.losses]
    assert [each.grad_norm for each in run.steps()] == pytest.approx(model.norms, rel=1e-5)


def test_names_that_clash_links_tags_and_the_tuner_lose_nothing(job, open_run):
    run = open_run()
    recorder = RemoteCheckpointRecorder(run)
    savers = [
        job.top_two("a", filename="best", save_last="link"),
        job.ModelCheckpoint("b", filename="best", save_weights_only=True),
    ]
    keep_first = job.at_step(4, lambda: (recorder.wait(), recorder.tag(1, "keep")))
    trainer, model = (
        job.trainer(recorder, *savers, keep_first, max_epochs=3),
        job.Net(odd=None, activation=None),
    )
    job.Tuner(trainer).lr_find(model, job.data(), job.data(1), num_training=15)
    job.fit(trainer, model)

    io = trainer.strategy.checkpoint_io
    assert sorted(io.load_checkpoint(path)["global_step"] for path in savers[0].best_k_models) == [6, 9]
    assert "optimizer_states" not in io.load_checkpoint("b/best.ckpt")
    assert io.load_checkpoint("last.ckpt")["global_step"] == 9
    assert sorted(entry.step for entry in recorder.entries()) == [3, 6, 9, 9, 9]
    with pytest.raises(CheckpointNotFound, match="resume_path"):
        io.load_checkpoint("c/best.ckpt")

    # The newest entry holds only weights.
    assert job.resume_path(trainer) == f"milepost://{run.name}@{recorder.entry('last.ckpt').version}"


@pytest.mark.filterwarnings("ignore:You.re resuming from a checkpoint that ended before the epoch")
def test_a_best_of_weights_alone_outlives_a_restart_from_behind_its_successor(job, open_run):
    def start(*callbacks):
        whole = job.ModelCheckpoint("last", every_n_train_steps=4)
        best = job.ModelCheckpoint("best", monitor="score", save_weights_only=True)
        trainer = job.trainer(run, whole, best, *callbacks)
        with pytest.raises(Crash):
            job.fit(trainer)
        RemoteCheckpointRecorder(run).wait()
        return trainer.strategy.checkpoint_io.load_checkpoint(best.best_model_path)["global_step"]

    run = open_run()
    assert start(job.at_step(7, crash)) == 6
    assert start(job.at_step(5, crash)) == 3


@pytest.mark.filterwarnings("ignore:You defined a `validation_step` but have no `val_dataloader`")
@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize("how", [{}, {"save_weights_only": True}, {"monitor": None}, {"logger": False}])
def test_a_checkpoint_carries_the_value_that_lightning_saw(validates, how, job, open_run):
    run, options = open_run(retention=Retention(keep_last=1, keep_best=1, metric="fit")), dict(how)
    logger = {"logger": options.pop("logger")} if "logger" in how else {}
    saver = job.ModelCheckpoint(**{"monitor": "fit", "save_top_k": -1} | options)
    trainer = job.trainer(run, saver, max_epochs=3, **logger)
    trainer.fit(job.ByEpoch(), job.data(), job.data(1) if validates else None)
    entries = RemoteCheckpointRecorder(run).entries()
    assert [(entry.step, entry.metrics["fit"]) for entry in entries] == [(6, 1), (9, 2)]


def test_a_checkpoint_between_validations_does_not_inherit_a_score(job, open_run):
    savers = [job.ModelCheckpoint("a", save_top_k=-1), job.ModelCheckpoint("b", every_n_train_steps=7)]
    job.fit(job.trainer(run := open_run(), *savers, max_epochs=3))
    scores = {entry.step: entry.metrics.get("score") for entry in RemoteCheckpointRecorder(run).entries()}
    assert scores == {3: 5, 6: 1, 7: None, 9: 4}


def test_a_folder_within_the_earlier_one_is_moved_to_once(job, open_run):
    run = open_run()
    job.fit(job.trainer(run, job.top_two("a"), max_epochs=3))
    job.fit(job.trainer(run, job.top_two("a/again")))
    assert names(run) == ["epoch=1-step=6.ckpt", "epoch=4-step=15.ckpt", "last.ckpt"]


def test_fit_waits_for_its_saves_even_as_a_second_try_in_an_except_block(job, proxy, open_run):
    run = open_run()
    reached, release = proxy.stall(lambda each: each.is_chunk, times=1)
    threading.Thread(target=lambda: (reached.wait(30), time.sleep(0.5), release.set())).start()
    try:
        crash()
    except Crash:
        job.fit(job.trainer(run, max_epochs=1))
    assert run.pending().saves == 0


def test_a_fork_goes_on_from_its_parent_and_finds_its_best(job, open_run):
    parent = open_run()
    job.fit(job.trainer(parent, job.top_two("a"), max_epochs=3))
    before = names(parent)
    fork = open_run("fork", parent=f"{parent.name}@latest")
    trainer = job.trainer(fork, job.top_two("b"))
    model = job.fit(trainer)
    trainer.test(model, job.data(1), ckpt_path="best", verbose=False)

    best = RemoteCheckpointRecorder(parent).load(step=6)
    assert bits(model.state_dict()) == bits(best["state_dict"])
    assert (fork.steps()[0].step, names(parent)) == (10, before)


def test_an_attempt_starts_only_after_loading_and_never_on_a_guess(job, proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0.2")
    with open_run() as died_early:
        died_early.log_step(StepRecord(99, 1.0))
    run = open_run()
    job.fit(job.trainer(run, max_epochs=1))
    assert (run.info().attempt, run.steps()[-1].step) == (2, 3)

    with pytest.raises(RuntimeError, match="size mismatch"):
        job.fit(job.trainer(run), job.Net(width=9))
    forgetful = job.trainer(run)
    job.resume_path(forgetful)
    with pytest.raises(InvalidRequest, match="pass ckpt_path"):
        forgetful.fit(job.Net(), job.data(), job.data(1))
    proxy.go_down()
    with pytest.raises(ServiceUnavailable):
        job.resume_path(job.trainer(run))
    proxy.mend()
    assert run.info().attempt == 2

    other = open_run("other")
    job.fit(job.trainer(other, job.ModelCheckpoint(save_weights_only=True), max_epochs=1))
    with pytest.raises(DeserializeError, match="more than the weights"):
        job.resume_path(job.trainer(other))


def test_a_failed_save_fails_fit_and_spares_what_it_would_have_replaced(job, proxy, open_run):
    def refuse():
        RemoteCheckpointRecorder(run).wait()
        problem = b'{"title": "", "status": 422, "detail": "no room", "code": "invalid_request"}'
        proxy.fault(lambda each: "/uploads" in each.path, lambda *_: Reply(422, problem))

    with pytest.raises(RecorderError, match="at step 6 failed: no room"), open_run() as run:
        job.fit(job.trainer(run, job.at_step(5, refuse), max_epochs=2))
    assert (run.info().state, names(run)) == ("failed", ["epoch=0-step=3.ckpt"])


def test_cancelling_the_run_stops_fit(job, open_run):
    def cancel():
        run._client.change(RunChange(state="cancelled"))
        while not run.cancelled:
            time.sleep(0.05)

    with open_run() as run:
        trainer = job.trainer(run, job.at_step(2, cancel))
        job.fit(trainer)
    assert (run.info().state, names(run)) == ("cancelled", ["epoch=0-step=3.ckpt"])


def test_what_would_not_work_is_refused(job, open_run):
    run = open_run()
    for options, message in [
        ({"plugins": []}, "needs Trainer"),
        ({"logger": job.MilepostLogger(open_run())}, "same ExperimentRun"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            job.resume_path(job.trainer(run, **options))
    with pytest.raises(InvalidRequest, match="ExperimentRun"):
        job.MilepostLogger(run.info())


def test_the_example_trains_and_then_has_nothing_left_to_do(job, project, open_run, monkeypatch, capsys):
    monkeypatch.setenv("MILEPOST_RUN", f"{project}/run")
    for _ in range(2):
        runpy.run_path(str(ROOT / "examples/lightning_fit.py"))
    first, second = (line for line in capsys.readouterr().out.splitlines() if line.startswith("stopped"))
    run = open_run(mode="read")
    assert (first, run.info().state, len(run.steps()), len(names(run))) == (second, "finished", 192, 3)


def test_the_public_names_are_as_released(job):
    promises.check_module(importlib.import_module("milepost.integrations.lightning"))
