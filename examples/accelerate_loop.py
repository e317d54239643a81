"""A loop with accelerate and FSDP2, on ranks that share no disk: one call saves, and one resumes.

With a service running (`make run`): python examples/accelerate_loop.py [--ranks 3]
Stop it and start it again: it goes on.
"""

import argparse
import os

import launcher
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState

from milepost import ExperimentRun, Retention, StepRecord
from milepost.integrations.accelerate import resume, save_state


def train(options):
    PartialState(cpu=True, backend="gloo")
    launcher.fsdp_on_the_cpu()
    fsdp = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    accelerator = Accelerator(fsdp_plugin=fsdp)
    assert accelerator.is_fsdp2

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 512), torch.nn.GELU(), torch.nn.Linear(512, 1))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    torch.manual_seed(accelerator.process_index)  # each rank's generators are part of the state

    name = os.environ.get("MILEPOST_RUN", "examples/accelerate-loop")
    with ExperimentRun(name, retention=Retention(keep_last=3)) as run:
        entry = resume(accelerator, run)
        step = entry.step if entry else 0
        while step < options.steps:
            step, x = step + 1, torch.randn(32, 32)
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(x), x[:, :4].sin().sum(1, keepdim=True))
            accelerator.backward(loss)
            norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            run.log_step(StepRecord(step, norm, loss=loss))
            if step % 4 == 0:
                save_state(accelerator, run, step=step, metrics={"loss": loss})
    launcher.report(step, *launcher.torch_weights(model))
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    launcher.launch(train, options.ranks, options)
