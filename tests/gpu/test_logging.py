import copy
import pickle

import pytest
import torch

from milepost import InvalidRequest, StepRecord
from milepost.integrations.torch import clip_gradients


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("side", [False, True])
def test_logging_waits_for_nothing_and_keeps_the_value_at_the_call(recorder, hold, side):
    run, model = recorder.run, torch.nn.Linear(4, 4, device="cuda")
    optimizer, value = torch.optim.SGD(model.parameters()), torch.zeros((), device="cuda")
    model(torch.ones(4, device="cuda")).sum().backward()

    def log(step):
        run.log_step(clip_gradients(optimizer, 100.0, step=step, loss=value.fill_(step)))
        run.log_metrics(step, {"bf16": value.bfloat16(), "int": value.long()[None], "bool": value > 1})

    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        log(0)  # loading a kernel for the first time waits for the device
        for _ in range(6):
            hold()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for step in range(1, 20):
                log(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not torch.cuda.current_stream().query()
    assert [each.loss for each in run.steps()] == list(range(20))
    assert [each.grad_norm for each in run.steps()] == pytest.approx([20**0.5] * 20)
    counted = {step: step for step in range(20)}
    assert run.metrics() == {"bf16": counted, "int": counted, "bool": {step: step > 1 for step in range(20)}}


def test_a_step_record_of_device_numbers_acts_as_one_of_floats():
    record = StepRecord(1, *torch.tensor([2.5, 1.0, 0.25], device="cuda"))
    norm = record.grad_norm
    assert norm > 2 and norm > record.loss and norm == 2.5 and 1 + norm * 2 - record.loss == 5.75
    assert f"{norm:.2f} {norm} {round(norm)}" == "2.50 2.5 2"
    assert (
        record == copy.deepcopy(record) == pickle.loads(pickle.dumps(record)) == StepRecord(1, 2.5, 1, 0.25)
    )


def test_logging_within_a_capture_is_refused(recorder):
    value = torch.ones((), device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(InvalidRequest, match="after a replay"):
        recorder.run.log_step(StepRecord(1, value + 1))


@pytest.mark.parametrize("same_stream", [False, True])
def test_saves_and_telemetry_are_sent_while_a_graph_is_captured_and_replayed(recorder, same_stream):
    run, graph, stream = recorder.run, torch.cuda.CUDAGraph(), torch.cuda.Stream()
    weight = torch.zeros(5_000_000, device="cuda")
    # Packing is held back until the capture is under way.
    with run._connection.session().outbox.telemetry._packing:
        with torch.cuda.stream(stream if same_stream else None):
            recorder.record_async(weight[:10], step=0)
            run.log_step(StepRecord(0, weight.add_(1)[0]))
            saving = recorder.record_async(weight, step=1)  # in a larger buffer
        capture = torch.cuda.graph(graph, stream=stream)
        capture.__enter__()
    try:
        weight.add_(1)
        saving.result()
    finally:
        capture.__exit__(None, None, None)
    for step in range(2, 6):
        graph.replay()
        run.log_step(StepRecord(step, weight[0]))
        recorder.record_async(weight, step=step)
    recorder.wait()
    assert [each.grad_norm for each in run.steps()] == [1, 2, 3, 4, 5]
    assert all(bool((recorder.load(step=step) == step).all()) for step in range(1, 6))
