"""DeepSpeed's ZeRO in a loop of your own, on ranks that share no disk.

With a service running (`make run`): python examples/deepspeed_zero.py [--stage 3]
Stop it and start it again: it goes on. With another number of `--ranks`, it says what to do.
"""

import argparse
import os

import launcher
import torch

from milepost import ExperimentRun, Retention, StepRecord
from milepost.integrations.deepspeed import resume, save_checkpoint


def train(options):
    import deepspeed

    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 512), torch.nn.GELU(), torch.nn.Linear(512, 1))
    config = {"train_micro_batch_size_per_gpu": 32, "zero_optimization": {"stage": options.stage}}
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    name = os.environ.get("MILEPOST_RUN", f"examples/deepspeed-zero{options.stage}")
    with ExperimentRun(name, retention=Retention(keep_last=3)) as run:
        progress = {"batches": 0}
        resume(engine, run, client_state=progress)
        while engine.global_steps < options.steps:
            seed = progress["batches"] * options.ranks + engine.global_rank
            x = torch.randn(32, 32, generator=torch.Generator().manual_seed(seed))
            loss = torch.nn.functional.mse_loss(engine(x), x[:, :4].sin().sum(1, keepdim=True))
            engine.backward(loss)
            engine.step()
            progress["batches"] += 1
            run.log_step(StepRecord(engine.global_steps, engine.get_global_grad_norm(), loss=loss))
            if engine.global_steps % 4 == 0:
                save_checkpoint(engine, run, client_state=progress, metrics={"loss": loss})
    launcher.report(engine.global_steps, *launcher.torch_weights(model))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, default=2, choices=[2, 3])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    launcher.deepspeed_on_the_cpu()
    launcher.launch(train, options.ranks, options)
