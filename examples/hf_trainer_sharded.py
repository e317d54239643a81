"""The Hugging Face Trainer with FSDP2 or DeepSpeed, on ranks that share no disk.

With a service running (`make run`): python examples/hf_trainer_sharded.py [fsdp|fsdp-full|zero2|zero3]
Stop it and start it again: it goes on, and with FSDP also on another number of `--ranks`.
"""

import argparse
import os

import launcher
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from milepost import ExperimentRun, Retention
from milepost.integrations.huggingface import MilepostCallback, resume_path


def sharding(method):
    if method.startswith("zero"):
        batches = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
        return {"deepspeed": batches | {"zero_optimization": {"stage": int(method[-1])}}}
    state = "FULL_STATE_DICT" if method == "fsdp-full" else "SHARDED_STATE_DICT"
    return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": state}}


def train(options):
    args = TrainingArguments(
        "output",
        max_steps=options.steps,
        learning_rate=3e-3,
        optim="adamw_torch",
        per_device_train_batch_size=8,
        save_steps=4,
        logging_steps=1,
        enable_jit_checkpoint=True,  # on SIGTERM to any rank, all save and stop
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
        report_to="none",
        **sharding(options.method),
    )
    if options.method.startswith("fsdp"):
        launcher.fsdp_on_the_cpu()

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    rows = (torch.randint(64, (960, 1)) + torch.randint(1, 4, (960, 1)) * torch.arange(16)) % 64
    data = [{"input_ids": row, "labels": row} for row in rows]

    name = os.environ.get("MILEPOST_RUN", f"examples/hf-trainer-{options.method}")
    with ExperimentRun(name, retention=Retention(keep_last=3)) as run:
        trainer = Trainer(model, args, train_dataset=data, callbacks=[MilepostCallback(run)])
        assert trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        trainer.train(resume_from_checkpoint=resume_path(trainer))
    launcher.report(trainer.state.global_step, *launcher.torch_weights(model))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", nargs="?", default="fsdp", choices=["fsdp", "fsdp-full", "zero2", "zero3"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    if options.method.startswith("zero"):
        launcher.deepspeed_on_the_cpu()
    launcher.launch(train, options.ranks, options)
