"""Real ranks over gloo. tests/jobs/sharded.py has what each of them does."""

import contextlib
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from milepost import RemoteCheckpointRecorder
from tests.rig import forking
from tests.rig.process import ROOT

PRELOAD = ("pytest", "torch._dynamo", "torch.distributed.fsdp", "milepost.integrations.dcp")
MIB = 1 << 20


@pytest.fixture
def start(service, project, tmp_path, monkeypatch):
    """Starts a scenario's ranks, each with a disk of its own and, if given, a proxy."""
    monkeypatch.setenv("MILEPOST_RUN", f"{project}/run")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with contextlib.ExitStack() as running:

        def start_ranks(scenario, size, proxies=None, **env):
            ranks = []
            for rank in range(size):
                own = {"MILEPOST_CACHE_DIR": str(tmp_path / f"cache-{scenario}-{size}-{rank}")}
                own |= {"MILEPOST_URL": proxies[rank].url} if proxies else {}
                command = [
                    sys.executable,
                    ROOT / "tests/jobs/sharded.py",
                    scenario,
                    tmp_path,
                    str(rank),
                    str(size),
                ]
                process = forking.Popen(
                    command, PRELOAD, env=os.environ | own | env, stderr=subprocess.PIPE, text=True
                )
                ranks.append(running.enter_context(process))
                running.callback(process.kill)
            return ranks

        yield start_ranks


def succeed(ranks):
    errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * len(ranks), "\n".join(errors)


def test_fsdp_state_from_two_ranks_resumes_on_two_three_and_one_and_loads_whole(start, open_run, tmp_path):
    succeed(start("train_and_save", 2))
    recorder, saved = RemoteCheckpointRecorder(open_run(mode="read")), torch.load(tmp_path / "saved")
    full, delta = recorder.entries()
    assert delta.stored_bytes < 0.9 * full.stored_bytes

    with pytest.warns(UserWarning, match="different values in 'model'"):  # the batch norm's statistics
        loaded = recorder.load()
    assert loaded["model"]["0.weight"] is loaded["model"]["3.weight"]
    assert (loaded["own0"], loaded["own1"], loaded["plain"]) == (
        0,
        1,
        {7: "seven", "7": {}, "pair": (1, 2.0)},
    )
    torch.testing.assert_close(loaded["optimizer"]["state"], saved["optimizer"], rtol=0, atol=0)
    recorder.load_files(tmp_path / "download")
    downloaded = safetensors.torch.load_file(tmp_path / "download/run-2.safetensors")
    for name, tensor in saved["model"].items():
        assert torch.equal(loaded["model"][name], tensor)
        assert torch.equal(downloaded[f"model.{name}"], tensor)

    for size in (2, 3, 1):
        succeed(start("resume", size))


def test_replicas_go_up_once_and_a_rank_fetches_only_its_own_chunks(start, service, new_proxy, open_run):
    proxies = [new_proxy(service.url) for _ in range(2)]
    succeed(start("save_layouts", 2, proxies))
    (entry,) = RemoteCheckpointRecorder(open_run(mode="read")).entries()
    sent = [sum(each.sent_bytes for each in proxy.chunks("PUT")) for proxy in proxies]
    assert sum(sent) < entry.stored_bytes < 48 * MIB  # the service writes the root

    proxies = [new_proxy(service.url) for _ in range(2)]
    succeed(start("load_rows", 2, proxies))
    for proxy in proxies:
        assert 6 * MIB < sum(each.received_bytes for each in proxy.chunks("GET")) < 8 * MIB


def test_torchs_own_calls_work_through_the_writer_and_the_reader_with_no_pickle(start, open_run):
    succeed(start("stock_calls", 2))
    loaded = RemoteCheckpointRecorder(open_run(mode="read")).load("stock")
    assert loaded["optimizer"]["state"]["0.weight"]["exp_avg"].shape == (400, 400)
    assert loaded["optimizer"]["param_groups"][0]["lr"] == 1e-6


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_in_mid_save_publishes_nothing(victim, start, service, new_proxy, open_run):
    proxies = [new_proxy(service.url) for _ in range(2)]
    reached, release = proxies[victim].stall(lambda exchange: exchange.is_chunk)
    ranks = start("fail", 2, proxies, MILEPOST_RETRY_SECS="2")
    assert reached.wait(60)
    ranks.pop(victim).kill()
    release.set()
    succeed(ranks)
    assert RemoteCheckpointRecorder(open_run(mode="read")).entries() == []


def test_the_example_reshards_and_leaves_checkpoints_and_telemetry(start, open_run):
    done = forking.run([sys.executable, ROOT / "examples/fsdp_reshard.py"], PRELOAD)
    assert done.returncode == 0, done.stderr
    run = open_run(mode="read")
    assert [entry.step for entry in RemoteCheckpointRecorder(run).entries()] == [40, 50, 60]
    steps = run.steps()
    assert [each.step for each in steps] == list(range(1, 61))
    assert steps[-1].loss < steps[0].loss / 2
