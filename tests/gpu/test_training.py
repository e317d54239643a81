import pytest
import torch

from milepost import RngState
from milepost.integrations.torch import clip_gradients
from tests.gpu.bits import bits

pytestmark = pytest.mark.usefixtures("deterministic")


class Job:
    def __init__(self, seed, amp=False, **options):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(0.3)]
        self.model = torch.nn.Sequential(*layers, torch.nn.Linear(32, 1)).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, **options)
        # So large that the first steps overflow.
        self.scaler = torch.amp.GradScaler(init_scale=2.0**18, growth_interval=3, enabled=amp)
        self.data = torch.Generator("cuda").manual_seed(seed)
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "scaler")}
        self.state["rng"] = RngState(self.data)

    def step(self, step):
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16, self.scaler.is_enabled()):
            loss = self.model(torch.randn(8, 16, device="cuda", generator=self.data)).square().mean()
        self.scaler.scale(loss).backward()
        record = clip_gradients(self.optimizer, 1.0, step=step, loss=loss, scaler=self.scaler)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return record

    def summary(self):
        return bits([each.state_dict() for each in (self.model, self.optimizer, self.scaler)])


@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("option", ["foreach", "fused", "capturable"])
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_training_resumes_bit_for_bit_in_new_objects_and_in_used_ones(recorder, option, amp):
    unbroken, history = Job(0, amp, **{option: True}), []
    for step in range(1, 15):
        history.append(unbroken.step(step))
        if step == 8:
            recorder.record_async(unbroken.state, step=step)
    expected = unbroken.summary()
    for job in (Job(1, amp, **{option: True}), unbroken):
        assert recorder.resume(job.state).step == 8
        assert [job.step(step) for step in range(9, 15)] == history[8:]
        assert job.summary() == expected


def test_a_captured_training_step_goes_on_from_what_is_resumed(recorder):
    job, graph, stream = Job(0, capturable=True, fused=True), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        job.optimizer.zero_grad()
        job.model(torch.randn(8, 16, device="cuda")).square().mean().backward()
        job.optimizer.step()

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    graph.replay()
    recorder.record_async(job.state, step=1)
    graph.replay()
    expected = job.summary()
    graph.replay()
    recorder.resume(job.state)
    graph.replay()
    assert job.summary() == expected


@pytest.mark.filterwarnings("ignore")  # the compiler has many of its own
def test_a_model_compiled_to_graphs_trains_beside_uploads_and_loads_uncompiled(recorder):
    job, losses = Job(0), []
    job.model = job.state["model"] = torch.compile(job.model, mode="reduce-overhead")
    for step in range(6):
        recorder.run.log_step(record := job.step(step))
        recorder.record_async(job.state, step=step)
        losses.append(record)
    plain = Job(1)
    recorder.resume(plain.state)
    assert bits(list(plain.model.parameters())) == bits(list(job.model.parameters()))
    assert recorder.run.steps() == losses
