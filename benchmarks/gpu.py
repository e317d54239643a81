"""On a CUDA device: the stall of `record_async`, the cost of an upload to training, and a load.

Name the models to run, as in `python -m benchmarks.gpu small`. Allow 64 GB of disk for the large one.
"""

import os
import statistics
import sys
import tempfile
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.harness import empty_cache, serving, table
from benchmarks.stall import report_slowdown, report_stalls
from milepost import ExperimentRun, RemoteCheckpointRecorder
from milepost.integrations.torch import clip_gradients

# The shapes of distilgpt2 and gpt2-large, and how many rounds each gets after the first.
MODELS = {
    "small": ({"n_layer": 6, "n_embd": 768, "n_head": 12}, 5),
    "large": ({"n_layer": 36, "n_embd": 1280, "n_head": 20}, 2),
}
BATCH = (8, 1024)


class Training:
    """From random weights, on random tokens, in bfloat16 with AdamW's state in float32."""

    def __init__(self, shape):
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = GPT2LMHeadModel(GPT2Config(**shape)).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-5, fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.steps = 0

    def step(self):
        self.steps += 1
        tokens = torch.randint(50257, BATCH, device="cuda")
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        record = clip_gradients(self.optimizer, 1.0, step=self.steps, loss=loss)
        self.optimizer.step()
        return record

    def state_dicts(self):
        return {name: each.state_dict() for name, each in self.state.items()}

    def tensors(self):
        moments = (tensor for state in self.optimizer.state.values() for tensor in state.values())
        return [tensor.detach() for tensor in (*self.model.parameters(), *moments)]


def seconds(action):
    torch.cuda.synchronize()
    started = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def measure(shape, rounds, folder):
    training, futures = Training(shape), []
    training.step()
    tensors, file = training.tensors(), f"{folder}/state.pt"
    print(f"{sum(each.nbytes for each in tensors) / 1e9:.2f} GB in {len(tensors)} tensors\n")
    pinned = [torch.empty_like(each, device="cpu", pin_memory=True) for each in tensors]
    # Its fastest way, which keeps pinned buffers from save to save.
    keeping = dcp.FileSystemWriter(f"{folder}/dcp", sync_files=False, cache_staged_state_dict=True)

    def copy():
        for to, tensor in zip(pinned, tensors, strict=True):
            to.copy_(tensor, non_blocking=True)

    def async_save(writer):
        futures.append(dcp.async_save(training.state_dicts(), storage_writer=writer, no_dist=True))

    with serving(), ExperimentRun("bench/gpu") as run:
        recorder = RemoteCheckpointRecorder(run)
        ways = {
            "copy into existing pinned buffers": copy,
            "async_save": lambda: async_save(dcp.FileSystemWriter(f"{folder}/dcp", sync_files=False)),
            "async_save, keeping its buffers": lambda: async_save(keeping),
            "torch.save": lambda: torch.save(training.state_dicts(), file),
            "record_async": lambda: futures.append(recorder.record_async(training.state)),
        }
        stalls, steps = {name: [] for name in ways}, []
        for _ in range(rounds + 1):
            alone = statistics.median(seconds(lambda: run.log_step(training.step())) for _ in range(5))
            for name, way in ways.items():
                while futures:
                    futures.pop().result()
                stalls[name].append(seconds(way))
            beside = []
            while not futures[0].done():
                beside.append(seconds(lambda: run.log_step(training.step())))
            steps.append((alone, beside))
        report_stalls(stalls)
        report_slowdown(steps)
        loads(training, recorder, file)


def loads(training, recorder, file):
    def from_file():
        for name, state in torch.load(file, map_location="cuda").items():
            training.state[name].load_state_dict(state)

    rows = []
    for name, load in {"torch.load": from_file, "load": lambda: recorder.load(into=training.state)}.items():
        times = []
        for _ in range(3):
            empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            times.append(seconds(load))
        rows.append([name, statistics.median(times), (torch.cuda.max_memory_allocated() - before) >> 20])
    table(["into the model and optimizer", "seconds", "extra device MiB"], rows)


def main():
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device, and a build of torch that can use it")
    warnings.filterwarnings("ignore", module="torch.distributed")
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}\n")
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            measure(*MODELS[name], folder)


if __name__ == "__main__":
    main()
