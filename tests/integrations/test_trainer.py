import importlib
import os
import runpy
import shutil
import signal
import time

import pytest

from milepost import (
    DeserializeError,
    InvalidRequest,
    RecorderError,
    RemoteCheckpointRecorder,
    Retention,
    ServiceUnavailable,
)
from milepost_core.protocol.catalog import RunChange
from tests.frozen import promises
from tests.integrations import frugal
from tests.integrations.crashing import Crash, crash
from tests.rig.process import ROOT
from tests.rig.proxy import Reply


@pytest.fixture
def job(service, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    earlier = signal.getsignal(signal.SIGTERM)
    with frugal.importing("tests.integrations.trainer_job") as module:
        yield module
    signal.signal(signal.SIGTERM, earlier)  # the Trainer does not put the default handler back


def bits(trainer):
    return {name: tensor.numpy().tobytes() for name, tensor in trainer.model.state_dict().items()}


def saved(run):
    return [entry.step for entry in RemoteCheckpointRecorder(run).entries()]


def logged(trainer):
    return [
        (each["step"], each["loss"], each["grad_norm"])
        for each in trainer.state.log_history
        if "loss" in each
    ]


@pytest.mark.parametrize("adapter", [False, True])
def test_a_job_resumed_on_an_empty_disk_ends_as_an_unbroken_one(
    job, open_run, tmp_path, monkeypatch, adapter
):
    unbroken = job.trainer(None, "local", adapter=adapter, **job.BEST)
    unbroken.train()

    with pytest.raises(Crash), open_run(retention=Retention(keep_last=1)) as run:
        job.train(job.trainer(run, "a", job.at_step(11, crash), adapter=adapter, **job.BEST))
    run.prune()
    entries = RemoteCheckpointRecorder(run).entries()
    assert [(each.step, each.tags, each.metrics["eval_score"]) for each in entries] == [
        (6, ["best_model"], 1.0),
        (9, [], 3.0),
    ]
    assert run.info().state == "failed"
    shutil.rmtree("a")

    monkeypatch.setenv("MILEPOST_CACHE_DIR", str(tmp_path / "empty"))
    with open_run() as run:
        trainer = job.train(job.trainer(run, "b", adapter=adapter, **job.BEST))
    assert trainer.state.best_model_checkpoint == "b/checkpoint-6"
    assert bits(trainer) == bits(unbroken)
    steps = run.steps()
    assert [(each.step, each.loss, each.grad_norm) for each in steps] == logged(unbroken)
    assert [each.grad_norm_clipped for each in steps] == [min(each.grad_norm, 0.5) for each in steps]
    assert [each.step for each in run.steps(attempt=2)] == [10, 11, 12]
    assert run.metrics()["eval_score"] == {3: 2.0, 6: 1.0, 9: 3.0, 12: 3.0}
    assert (saved(run)[-1], run.info().state) == (12, "finished")
    assert run.info().config["training_args"]["save_steps"] == 3


@pytest.mark.parametrize("hook", ["on_step_begin", "on_substep_end", "on_optimizer_step"])
def test_the_save_on_sigterm_arrives_though_the_trainer_deletes_it(job, open_run, tmp_path, hook):
    def terminate():
        (manager,) = (
            each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")
        )
        manager.kill_wait = 0
        signal.raise_signal(signal.SIGTERM)
        while not manager.is_checkpoint_requested:
            time.sleep(0.01)

    run = open_run()
    trainer = job.trainer(run, "a", job.at_step(4, terminate, hook), enable_jit_checkpoint=True, **job.BEST)
    job.train(trainer)
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["checkpoint-3"]
    assert saved(run) == [3, 5 if hook == "on_optimizer_step" else 4]
    assert job.train(job.trainer(run, "b")).state.global_step == 12


def test_folders_left_by_another_job_are_not_uploaded_and_a_fork_resumes(job, open_run):
    job.trainer(None, "a", save_steps=4).train()
    for folder in os.scandir("a"):  # among folders of nearly one age, the Trainer keeps the highest steps
        os.utime(folder, (0, 0))
    run = open_run()
    job.train(job.trainer(run, "a", **job.BEST))
    assert saved(run) == [3, 6, 9, 12]

    fork = open_run("fork", parent=f"{run.name}@3")
    trainer = job.train(job.trainer(fork, "b", **job.BEST))
    assert (saved(fork), trainer.state.best_model_checkpoint) == ([12], "b/checkpoint-6")


def test_a_file_that_another_job_left_in_the_folder_is_set_aside_and_not_loaded(job, open_run, tmp_path):
    run = open_run()
    first = job.train(job.trainer(run, "a", max_steps=3))
    stale = tmp_path / "b/checkpoint-3/adapter_model.safetensors"
    stale.parent.mkdir(parents=True)
    stale.write_bytes(b"of another job")

    job.resume_path(job.trainer(run, "b"))
    assert sorted(os.listdir(stale.parent)) == sorted(os.listdir(f"{first.args.output_dir}/checkpoint-3"))
    assert [path.read_bytes() for path in tmp_path.glob("b/not-of-checkpoint-3-*/*")] == [b"of another job"]


def test_after_a_rewind_the_tag_goes_back_to_the_best_of_that_time(job, open_run):
    run = open_run()
    job.train(job.trainer(run, "a", max_steps=6, **job.BEST))
    run.rewind(1)
    with pytest.raises(Crash):
        job.train(job.trainer(run, "b", job.at_step(4, crash), **job.BEST))
    entries = RemoteCheckpointRecorder(run).entries(superseded=True)
    assert [(each.step, each.tags) for each in entries] == [(3, ["best_model"]), (6, [])]


def test_an_attempt_starts_only_after_loading_and_never_on_a_guess(job, proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_RETRY_SECS", "0.2")
    run = open_run()
    job.train(job.trainer(run, "a", max_steps=2)).save_model("final")
    RemoteCheckpointRecorder(run).record_files("final", "final")

    with pytest.raises(RuntimeError, match="size mismatch"):
        job.train(job.trainer(run, "b", width=4))
    trainer = job.trainer(run, "b")
    assert job.resume_path(trainer) == "b/checkpoint-2"
    with pytest.raises(InvalidRequest, match="pass resume_from_checkpoint"):
        trainer.train()
    proxy.go_down()
    with pytest.raises(ServiceUnavailable):
        job.resume_path(trainer)
    proxy.mend()
    assert run.info().attempt == 1

    other = open_run("other")
    trainer = job.train(job.trainer(other, "c", max_steps=1, save_only_model=True))
    with pytest.raises(DeserializeError, match="save_only_model"):
        job.resume_path(trainer)
    with pytest.raises(InvalidRequest, match="MilepostCallback"):
        job.resume_path(job.trainer(None, "d"))


def test_training_goes_on_during_an_upload_and_a_failed_last_one_fails_train(job, proxy, open_run):
    def refuse_the_next():
        assert run.pending().saves == 1
        release.set()
        RemoteCheckpointRecorder(run).wait()
        problem = b'{"title": "", "status": 422, "detail": "no room", "code": "invalid_request"}'
        proxy.fault(lambda each: "/uploads" in each.path, lambda *_: Reply(422, problem))

    _, release = proxy.stall(lambda each: each.is_chunk)
    with pytest.raises(RecorderError, match="at step 5 failed: no room"), open_run() as run:
        job.train(job.trainer(run, "a", job.at_step(5, refuse_the_next), max_steps=5))
    assert (run.info().state, saved(run)) == ("failed", [3])


def test_cancelling_the_run_saves_and_stops(job, open_run):
    def cancel():
        run._client.change(RunChange(state="cancelled"))
        while not run.cancelled:
            time.sleep(0.05)

    with open_run() as run:
        job.train(job.trainer(run, "a", job.at_step(2, cancel)))
    assert (run.info().state, saved(run)) == ("cancelled", [2])


def test_the_example_trains_and_then_has_nothing_left_to_do(job, project, open_run, monkeypatch, capsys):
    monkeypatch.setenv("MILEPOST_RUN", f"{project}/run")
    for _ in range(2):
        runpy.run_path(str(ROOT / "examples/hf_trainer.py"))
    first, second = (line for line in capsys.readouterr().out.splitlines() if line.startswith("stopped"))
    run = open_run(mode="read")
    assert (first, run.info().state, len(run.steps()), saved(run)[-1]) == (second, "finished", 60, 60)


def test_the_public_names_are_as_released(job):
    promises.check_module(importlib.import_module("milepost.integrations.huggingface"))
