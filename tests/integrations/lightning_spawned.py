"""A Lightning job that starts its own ranks: `STRATEGY EPOCHS RUN`. The parent saves too, afterwards."""

import sys

import torch

from milepost import ExperimentRun, RemoteCheckpointRecorder
from tests.integrations import lightning_job as job

if __name__ == "__main__":
    with ExperimentRun(sys.argv[3]) as run:
        saver = job.top_two(f"{sys.argv[2]}-epochs")
        trainer = job.trainer(run, saver, strategy=sys.argv[1], devices=2, max_epochs=int(sys.argv[2]))
        model = job.fit(trainer, batches=4)
        recorder = RemoteCheckpointRecorder(run)
        torch.testing.assert_close(
            model.state_dict(), recorder.load("last.ckpt")["state_dict"], rtol=0, atol=0
        )
        best = job.Net.load_from_checkpoint(saver.best_model_path).state_dict()
        torch.testing.assert_close(best, recorder.load(best=("score", "min"))["state_dict"], rtol=0, atol=0)
        recorder.record({"after": "fit"}, "the parent's")
