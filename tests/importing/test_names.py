"""What names say, and which files belong together."""

import pytest

from milepost._importing import layout, names


@pytest.mark.parametrize(
    ("name", "step", "epoch", "number"),
    [
        ("checkpoint-500", None, None, 500),
        ("ckpt500.pth.tar", None, None, 500),
        ("000500.pt", None, None, 500),
        ("model_step_1,500.pt", 1500, None, None),
        ("step-2.5k.pt", 2500, None, None),
        ("step1e5.pt", 100_000, None, None),
        ("step-500-of-1000.pt", 500, None, None),
        ("epoch_3_of_10.pt", None, 3, None),
        ("ep3-ba1200-rank0.pt", 1200, 3, None),
        ("G_10k.pth", None, None, 10_000),
        ("resnet50_1500.pt", None, None, 1500),
        ("state_500.pt", None, None, 500),
        ("llama-7b-lr1e-4-seed_42-500.safetensors", None, None, 500),
        ("model-500-00001-of-00002.safetensors", None, None, 500),
        ("model_2024-01-15_12-30-00_500.pt", None, None, 500),
        ("model_500_0.3456.pt", None, None, 500),
        ("model_0.3456_500.pt", None, None, 500),
        ("epoch=1-step=500.ckpt", 500, 1, None),
        ("epoch=1-step=500-v1.ckpt", 500, 1, None),
        ("epoch=01-val_loss=0.32-step=500.0.ckpt", 500, 1, None),
        ("global_step500", 500, None, None),
        ("iter_0000500", 500, None, None),
        ("Model_Step_500_Loss_2.pt", 500, None, None),
        ("epoch3step500.pt", 500, 3, None),
        ("model_500_steps.pt", 500, None, None),
        ("3epochs_500steps.pt", 500, 3, None),
        ("lora_e3_s500.pt", None, 3, None),
        ("epoch3step_500.pt", 500, 3, None),
        ("run1_step_20000101.pt", 20_000_101, None, None),
        ("ckpt_500_epoch_3.pt", None, 3, 500),
        ("ckpt_epoch_3_500.pt", None, 3, 500),
        ("model_3_epochs_step_500.pt", 500, 3, None),
        ("model_epoch_3.pt", None, 3, None),
        ("checkpoint-epoch-3", None, 3, None),
        ("weights.03-0.45.h5", None, 3, None),
        *(
            (name, None, None, None)
            for name in (
                *("last.ckpt", "last-v1.ckpt", "resnet50.pt", "gpt-2.pt", "model_3_1500.pt", "fold_1.pt"),
                *(
                    "model_20240115.pt",
                    "model_20240115_123000.pt",
                    "ckpt-2024-01-15.pt",
                    "ckpt_15.01.2024.pt",
                ),
                *("model_1705321800.pt", "model_0.345.pt", "model-0.345.pt", "val_loss=2.ckpt", "acc_95.pt"),
                *("model-00001-of-00002.safetensors", "lr_1e-4.pt", "best_model_rank0.pt", "llama-3.1-8b.pt"),
            )
        ),
    ],
)
def test_only_a_step_is_taken_for_a_step(name, step, epoch, number):
    found = names.clues(name)
    assert (found.step, found.epoch, found.number) == (step, epoch, number)


SHARDS = "model-00001-of-00002.safetensors model-00002-of-00002.safetensors model.safetensors.index.json"
ZERO = "mp_rank_00_model_states.pt zero_pp_rank_0_mp_rank_00_optim_states.pt"


def under(folder, files):
    return [f"{folder}/{name}" for name in files.split()]


@pytest.mark.parametrize(
    "expected",
    [
        {
            "s/checkpoint-5": f"{SHARDS} rng_state_1.pth global_step5/mp_rank_00_model_states.pt",
            "s/final": "adapter_config.json adapter_model.safetensors",
            "s": f"{SHARDS} config.json training_args.bin tokenizer.json",
        },
        {
            "s/global_step5": ZERO,
            "s/my_tag": ZERO,
            "s/last.ckpt": "latest checkpoint/mp_rank_00_model_states.pt",
        },
        {"s/step_5": "model.safetensors model_1.safetensors optimizer.bin random_states_0.pkl"},
        {"s/500": "net.pt opt.pt", "s/iter_0000600": "mp_rank_00/model_optim_rng.pt"},
        {"s/step_5": "model_5.pt optimizer_5.pt", "s/step_6": "model_rank_0.pt model_rank_1.pt"},
        {"s/step_5": "model_0.pt model_1.pt", "s/steps_9/ckpt_0.pt": "", "s/steps_9/ckpt_1.pt": ""},
        {"s/dcp": ".metadata __0_0.distcp __1_0.distcp"},
        {"s": "model_index.json unet/config.json unet/diffusion_pytorch_model.safetensors"},
        {"checkpoint-5": "model.safetensors trainer_state.json"},
        {"s/4711/ckpt_1.pt": "", "s/4711/ckpt_2.pt": "", "s/4712/last.ckpt": "", "s/exp_1/best.pt": ""},
        {"s/steps_900/step_1.pt": "", "s/steps_900/step_2.pt": "", "s/steps_900/model.pt": ""},
        {"s/epochs_3/epoch_1.pt": "", "s/epochs_3/epoch_2.pt": ""},
        {"s": "config.json model.pt", "s/ckpt_1.pt": "", "s/best.pt": ""},
    ],
)
def test_files_are_grouped_as_their_tools_load_them(expected):
    paths = [path for name, files in expected.items() for path in under(name, files) or [name]]
    found = {each.path: set(each.members) if each.is_folder else set() for each in layout.groups(paths)}
    assert found == {name: set(files.split()) for name, files in expected.items()}


def test_loose_shards_are_one_checkpoint_and_data_is_none():
    files = "m-5-00001-of-00002.safetensors m-5-00002-of-00002.safetensors train.bin ._a.pt notes.txt"
    (found,) = layout.groups(under("s", files))
    assert (found.name, len(found.members)) == ("m-5.safetensors", 2)
