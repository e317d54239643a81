import pytest
import torch

from benchmarks.harness import memory
from milepost import RemoteCheckpointRecorder


def staging(recorder):
    return torch.from_numpy(recorder._connection.session().outbox.saves._staging._memory)


def test_the_buffer_is_pinned_reused_grown_and_let_go(recorder):
    sizes, addresses = [10, 5_000_000, 5_000_100, 7, 30_000_000], []
    recorder.record_async(torch.zeros(6_000))
    assert not staging(recorder).is_pinned()
    for size in sizes:  # each while the one before may still be on its way
        recorder.record_async(torch.arange(size, device="cuda"), step=size)
        assert staging(recorder).is_pinned()
        addresses.append(staging(recorder).data_ptr())
    assert addresses[1] == addresses[2] == addresses[3]
    last = staging(recorder)
    recorder.run.finish()
    assert not last.is_pinned()
    for size in sizes:
        assert torch.equal(recorder.load(step=size), torch.arange(size))


def test_several_runs_pin_small_buffers_side_by_side(service, open_run):
    recorders = [RemoteCheckpointRecorder(open_run(f"run-{number}")) for number in range(4)]
    for number, recorder in enumerate(recorders):
        recorder.record_async(torch.full((10,), number, device="cuda")).result()
    assert [int(recorder.load()[0]) for recorder in recorders] == [0, 1, 2, 3]


def test_a_failure_to_pin_warns_once_and_harms_neither_the_save_nor_training(recorder, monkeypatch, caplog):
    runtime = torch.cuda.cudart()
    register = runtime.cudaHostRegister
    # With flags that it does not know, so that the error is CUDA's own and stays pending as one does.
    monkeypatch.setattr(runtime, "cudaHostRegister", lambda address, size, _: register(address, size, 0xFF00))
    weight = torch.randn(3000, 3000, device="cuda")
    for _ in range(2):
        expected = weight.cpu()
        saving = recorder.record_async([weight, weight.t()])
        weight.add_(1)
        saving.result()
        assert all(map(torch.equal, recorder.load(), [expected, expected.t()]))
    assert not staging(recorder).is_pinned()
    assert caplog.text.count("cannot pin") == 1


class Resident(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return memory("RssAnon")


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_a_loaders_workers_fork_without_the_buffer_and_saves_go_on(recorder):
    def workers_memory():
        loader = torch.utils.data.DataLoader(Resident(), num_workers=2, multiprocessing_context="fork")
        return max(map(int, loader))

    weight = torch.zeros(1 << 28, device="cuda")
    before = workers_memory()
    for value in (1.0, 2.0):
        recorder.run.log_metrics(int(value), {"first": weight[0]})
        saving = recorder.record_async(weight.fill_(value))
        assert workers_memory() - before < weight.nbytes / 2
        saving.result()
        assert bool((recorder.load(device="cuda") == value).all())
