import threading

import pytest
import torch


def tensors(value):
    return [torch.full((3000, 2000), value, device="cuda").t() for _ in range(2)] + [
        torch.full((n,), value, device="cuda") for n in (1, 6_000_000, 9_000_000)
    ]


def all_are(state, value):
    return all(bool((tensor == value).all()) for tensor in state)


def stream(kind):
    return torch.cuda.stream(torch.cuda.Stream() if kind == "side" else None)


@pytest.mark.parametrize("worker", ["default", "side"])
@pytest.mark.parametrize("caller", ["default", "side"])
def test_a_save_holds_all_work_queued_before_it_and_none_after(recorder, save, hold, worker, caller):
    state = tensors(0.0)
    for value in (1.0, 2.0):  # the first save also pins, which waits for the device by itself
        torch.cuda.synchronize()
        with stream(worker):
            hold()
            for tensor in state:
                tensor.fill_(value)
        with stream(caller):
            save(state)
        with stream("side"):
            for tensor in reversed(state):
                tensor.fill_(-1.0)
        recorder.wait()
        assert all_are(recorder.load(), value)


def test_a_save_waits_for_what_a_state_dict_computes(recorder, save, hold):
    class Late:
        def state_dict(self):
            result = torch.zeros(1000, device="cuda")
            torch.cuda.synchronize()
            with stream("side"):
                hold()
                return result.fill_(1.0)

    save([torch.ones(1, device="cuda"), Late()])
    recorder.wait()
    assert all_are(recorder.load(), 1.0)


@pytest.mark.parametrize("caller", ["default", "side"])
def test_a_load_comes_after_queued_work_and_is_visible_at_once_on_any_stream(recorder, hold, caller):
    recorder.record(tensors(1.0))
    template = tensors(0.0)
    with stream("side"):
        hold()
        for tensor in template:
            tensor.fill_(-1.0)
    with stream(caller):
        recorder.load(into=template)
        assert torch.cuda.default_stream().query() and torch.cuda.current_stream().query()
    with stream("side"):
        assert all_are(template, 1.0)
    torch.cuda.synchronize()
    assert all_are(template, 1.0)


def test_a_strided_write_is_complete_when_it_returns(recorder, hold, monkeypatch):
    recorder.record(torch.ones(64, 64))
    template, copy = torch.zeros(64, 64, device="cuda").t(), torch.Tensor.copy_

    def slow_kernel(target, source):
        on_device = source.cuda()
        hold()
        return copy(target, on_device)

    monkeypatch.setattr(torch.Tensor, "copy_", slow_kernel)
    recorder.load(into=template)
    with stream("side"):
        assert template.cpu().min() == 1.0


def test_fresh_tensors_may_take_memory_that_queued_work_still_uses(recorder, hold):
    recorder.record(tensors(1.0))
    with stream("side"):
        freed = tensors(0.0)
        hold()
        for tensor in freed:
            tensor.fill_(-1.0)
        del freed, tensor
        loaded = recorder.load(device="cuda")
    torch.cuda.synchronize()
    assert all_are(loaded, 1.0)


def test_another_thread_may_save(recorder, save, hold):
    state = tensors(0.0)
    with stream("side"):
        hold()
        for tensor in state:
            tensor.fill_(1.0)
    thread = threading.Thread(target=save, args=[state])
    thread.start()
    thread.join()
    recorder.wait()
    assert all_are(recorder.load(), 1.0)
