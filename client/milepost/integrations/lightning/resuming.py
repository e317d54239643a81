"""Finding where a Trainer should go on from."""

from lightning.pytorch import Trainer

from milepost.errors import InvalidRequest
from milepost.integrations.lightning import hooks
from milepost.integrations.lightning.checkpoints import MilepostCheckpointIO
from milepost.integrations.lightning.logger import MilepostLogger, attach


def resume_path(trainer: Trainer, *, healthy: bool = False) -> str | None:
    """The `ckpt_path` for `trainer.fit`: the newest whole checkpoint, else the fork's parent.

        trainer.fit(model, ckpt_path=resume_path(trainer))

    Returns None only when the run has no checkpoint at all. The attempt starts once `fit` has loaded it.
    With `healthy`, it goes back to the last healthy checkpoint.

    Raises:
        InvalidRequest: The trainer has no `MilepostCheckpointIO`.
        DeserializeError: The run has checkpoints, but none that training can go on from.
    """
    io = trainer.strategy.checkpoint_io
    if not isinstance(io, MilepostCheckpointIO):
        raise InvalidRequest("resume_path needs Trainer(plugins=[MilepostCheckpointIO(run)])")
    attached = hooks.attach(trainer, io.state.handle)
    for logger in trainer.loggers:
        if isinstance(logger, MilepostLogger):
            attach(logger, trainer)
    attached.resuming, attached.healthy = True, healthy
    attached.path = attached.look(together=False)
    return attached.path
