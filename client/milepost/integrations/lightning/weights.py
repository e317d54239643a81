"""The step that a model's weights are from. Outside `fit`, a Trainer's own count knows nothing of that."""

from milepost.integrations.lightning.packages import Trainer

# It is kept on the model, so that it follows the weights to another Trainer or process.
_ATTRIBUTE = "_milepost_step"


def note_step(model: object, step: int | None) -> None:
    vars(model)[_ATTRIBUTE] = step


def step_of(trainer: Trainer) -> int:
    model = trainer.lightning_module
    step: int | None = None if is_fitting(trainer) else getattr(model, _ATTRIBUTE, None)
    return trainer.global_step if step is None else step


def is_fitting(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit"
