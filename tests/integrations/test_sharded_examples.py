"""Each example is killed in the middle of a save. Its launcher gives every rank an empty disk each time."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from milepost import RemoteCheckpointRecorder
from tests.rig import forking
from tests.rig.process import ROOT
from tests.rig.waiting import eventually

TORCH = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint")
PRELOAD = {
    "hf_trainer_sharded": (
        "deepspeed",
        *TORCH,
        "transformers.trainer",
        "transformers.models.gpt2.modeling_gpt2",
    ),
    "lightning_sharded": ("deepspeed", *TORCH, "lightning"),
    "jax_multihost": ("jax", "optax"),
}


@pytest.fixture
def start(service, project, monkeypatch, tmp_path, tmp_path_factory):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv(
        "TMPDIR", str(tmp_path_factory.getbasetemp())
    )  # a job that is killed leaves its folders
    started = []

    def start_example(command, run="run", **env):
        name, *arguments = command.split()
        preload = PRELOAD.get(name, PRELOAD["hf_trainer_sharded"])
        env = os.environ | {"MILEPOST_RUN": f"{project}/{run}"} | env
        with open(log := tmp_path / f"log-{len(started)}", "w") as output:
            script = [sys.executable, ROOT / f"examples/{name}.py", *arguments]
            started.append(process := forking.Popen(script, preload, env=env, stdout=output, stderr=output))
        process.log = log
        return process

    yield start_example
    for process in started:
        kill(process)


def kill(process):
    if process.poll() is None:
        for each in [*psutil.Process(process.pid).children(), process]:
            each.kill()
    process.wait()


def outcome(process):
    """The step that it stopped at, the percentage of the state on rank 0, and a digest of the weights."""
    assert process.wait(200) == 0, process.log.read_text()
    step, share, weights = re.search(
        r"step (\d+); rank 0 holds (\d+)%.*weights (\w+)", process.log.read_text()
    ).groups()
    return int(step), int(share), weights


@pytest.mark.parametrize(
    "example",
    [
        *(f"hf_trainer_sharded {method}" for method in ("fsdp", "fsdp-full", "zero2", "zero3")),
        *(f"deepspeed_zero --stage {stage}" for stage in (2, 3)),
        *(f"lightning_sharded {method}" for method in ("model-parallel", "deepspeed", "fabric")),
        "accelerate_loop",
        "jax_multihost",
    ],
)
def test_killed_and_resumed_it_ends_with_the_weights_of_an_unbroken_job(
    example, start, service, new_proxy, open_run
):
    def is_too_late(exchange):
        """Rank 1's part of every save after the first step's is held back."""
        return exchange.path.endswith("/parts/1") and b'"step":4,' not in exchange.body

    proxy = new_proxy(service.url)
    proxy.fault(is_too_late, lambda exchange, _: held.append(exchange))
    held = []
    unbroken, doomed = start(example, "unbroken"), start(example, MILEPOST_URL=proxy.url)
    eventually(lambda: held or doomed.poll() is not None, 200)
    assert held, doomed.log.read_text()
    recorder = RemoteCheckpointRecorder(open_run(mode="read"))
    eventually(recorder.entries, 60)  # rank 1 may be a whole save ahead of rank 0
    kill(doomed)
    assert {entry.step for entry in recorder.entries()} == {4}
    killed_in = recorder.run.info().attempt

    resumed = start(example)
    step, share, _ = expected = outcome(unbroken)
    assert (step, 45 < share < 55) == (12, True)
    assert outcome(resumed) == expected
    assert (recorder.latest().step, recorder.run.info().state) == (12, "finished")
    assert recorder.entry(step=12).attempt > killed_in
    if "fabric" not in example:
        records = [
            [(each.step, each.grad_norm) for each in open_run(name, mode="read").steps()]
            for name in ("run", "unbroken")
        ]
        assert records[0] == records[1]
        assert [step for step, _ in records[0]] == list(range(1, 13))


@pytest.mark.parametrize(
    ("example", "other"),
    [
        ("hf_trainer_sharded fsdp", "--ranks 3"),
        ("hf_trainer_sharded fsdp-full", "--ranks 3"),
        ("lightning_sharded model-parallel", "--ranks 3"),
        ("lightning_sharded fabric", "--ranks 1"),
        ("accelerate_loop", "--ranks 3"),
        ("jax_multihost", "--ranks 3 --devices 1 --model-axis 3"),
    ],
)
def test_it_resumes_on_another_number_of_ranks(example, other, start):
    """With nothing left to do, a job shows what it loaded. The Trainer takes one step, at a rate of zero."""
    _, share, weights = outcome(start(f"{example} --steps 4"))
    _, other_share, same_weights = outcome(start(f"{example} --steps 4 {other}"))
    assert (same_weights, other_share != share) == (weights, True)
    assert outcome(start(f"{example} --steps 8 {other}"))[0] == 8


@pytest.mark.parametrize("example", ["deepspeed_zero", "hf_trainer_sharded zero3"])
def test_deepspeed_on_another_number_of_ranks_says_what_to_do(example, start, open_run):
    outcome(start(f"{example} --steps 4"))
    attempt = open_run(mode="read").info().attempt
    assert (other := start(f"{example} --ranks 3")).wait(200) == 1
    assert re.search(
        "state of 2 ranks, and this job has 3. Resume on 2 ranks, or convert it.*ds_to_universal",
        other.log.read_text(),
    )
    assert open_run(mode="read").info().attempt == attempt


@pytest.mark.parametrize("method", ["fsdp", "zero2"])
def test_sigterm_to_one_rank_stops_all_with_a_save(method, start, service, project, open_run):
    job = start(f"hf_trainer_sharded {method} --steps 100000")
    latest = f"/v1/projects/{project}/runs/run/checkpoints/latest"
    eventually(lambda: service.request("GET", latest).status == 200 or job.poll() is not None, 200)
    max(psutil.Process(job.pid).children(), key=lambda rank: rank.pid).send_signal(signal.SIGTERM)
    step = outcome(job)[0]
    assert RemoteCheckpointRecorder(open_run(mode="read")).latest().step == step < 100000


def test_lightning_keeps_the_top_two_and_the_last_across_a_restart(start, open_run):
    for steps in (8, 16):
        outcome(start(f"lightning_sharded --steps {steps}"))
    recorder = RemoteCheckpointRecorder(open_run(mode="read"))
    assert [(each.name, each.step) for each in recorder.entries()] == [
        ("epoch=2-step=12.ckpt", 12),
        ("epoch=3-step=16.ckpt", 16),
        ("last.ckpt", 16),
    ]
    assert recorder.load(keys="state_dict.*")["state_dict"]["net.0.weight"].shape == (512, 32)


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_lightning_resumes_in_ranks_that_it_starts_itself(strategy, service, project, open_run, tmp_path):
    for epochs in ("2", "5"):
        command = [
            sys.executable,
            "-m",
            "tests.integrations.lightning_spawned",
            strategy,
            epochs,
            f"{project}/run",
        ]
        env = os.environ | {"PYTHONPATH": str(ROOT), "MILEPOST_CACHE_DIR": str(tmp_path / f"cache-{epochs}")}
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    run = open_run(mode="read")
    *_, last = entries = RemoteCheckpointRecorder(run).entries()
    assert (last.name, last.attempt) == ("the parent's", 2)
    kept = {each.name for each in entries if each.step}
    assert kept == {"epoch=1-step=4.ckpt", "epoch=4-step=10.ckpt", "last.ckpt"}
    assert (run.info().state, [each.step for each in run.steps()]) == ("finished", list(range(1, 11)))


@pytest.mark.parametrize("strategy", ["gathered", "fsdp-sharded", "fsdp-full", "fabric-fsdp"])
def test_lightnings_other_strategies_resume_exactly(strategy, service, project, open_run):
    def shards(steps, run):
        command = [
            sys.executable,
            "-m",
            "tests.integrations.lightning_strategies",
            strategy,
            steps,
            f"{project}/{run}",
        ]
        done = forking.run(command, PRELOAD["lightning_sharded"], cwd=ROOT, timeout=100)
        assert done.returncode == 0, done.stderr
        return sorted(re.findall(r"rank (\d) holds (\d+): (-?[\d.]{9})", done.stdout))

    assert shards("4", "run") != (unbroken := shards("8", "unbroken")) == shards("8", "run")
    assert [8000 < int(count) < 9500 for _, count, _ in unbroken] == [True, True]
    assert RemoteCheckpointRecorder(open_run(mode="read")).latest().attempt > 1
