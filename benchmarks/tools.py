"""Milepost and its peers behind one interface, each used as its own documentation has it.

Making one connects to the store. Only `save` and `load` are timed.
"""

import os
import shutil
import tempfile
from pathlib import Path

import boto3
import torch
import torch.distributed.checkpoint as dcp
from mlflow.store.artifact.s3_artifact_repo import S3ArtifactRepository
from s3torchconnector import S3Checkpoint, S3ClientConfig
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

from milepost import ExperimentRun, RemoteCheckpointRecorder

BUCKET, REGION = "peers", "us-east-1"
_PATH_STYLE = S3ClientConfig(force_path_style=True)


def peers_environment(settings):
    endpoint = settings["MILEPOST_S3_ENDPOINT"]
    keys = {name: value for name, value in settings.items() if name.startswith("AWS_")}
    return keys | {
        "AWS_ENDPOINT_URL": endpoint,
        "MLFLOW_S3_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": REGION,
    }


class Tool:
    def __init__(self, name, loading):
        self.name, self.uri = name, f"s3://{BUCKET}/{name}"

    def close(self):
        pass


class Milepost(Tool):
    """Each name is a project of its own, so that a full save has nothing to deduplicate."""

    def __init__(self, name, loading):
        self.recorder = RemoteCheckpointRecorder(
            ExperimentRun(f"{name}/run", mode="read" if loading else "write")
        )

    def save(self, state):
        self.recorder.record(state)

    def load(self, like):
        return self.recorder.load()

    def close(self):
        self.recorder.run.finish()


class Connector(Tool):
    config = _PATH_STYLE

    def __init__(self, name, loading):
        super().__init__(name, loading)
        self.checkpoint = S3Checkpoint(REGION, os.environ["AWS_ENDPOINT_URL"], self.config)

    def save(self, state):
        with self.checkpoint.writer(self.uri) as writer:
            torch.save(state, writer)

    def load(self, like):
        with self.checkpoint.reader(self.uri) as reader:
            return torch.load(reader)


class TunedConnector(Connector):
    """It opens 250 connections in place of 25."""

    config = S3ClientConfig(throughput_target_gbps=100, force_path_style=True)


class ThroughAFile(Tool):
    def __init__(self, name, loading):
        super().__init__(name, loading)
        self.file = Path(tempfile.mkdtemp()) / "state.pt"

    def close(self):
        shutil.rmtree(self.file.parent)


class Boto(ThroughAFile):
    def __init__(self, name, loading):
        super().__init__(name, loading)
        self.client = boto3.client("s3")

    def save(self, state):
        torch.save(state, self.file)
        self.client.upload_file(self.file, BUCKET, self.name)

    def load(self, like):
        self.client.download_file(BUCKET, self.name, str(self.file))
        return torch.load(self.file)


class Mlflow(ThroughAFile):
    """Its artifact store alone: a tracking server would only add to its times."""

    def __init__(self, name, loading):
        super().__init__(name, loading)
        self.artifacts = S3ArtifactRepository(self.uri)
        self.artifacts.list_artifacts()

    def save(self, state):
        torch.save(state, self.file)
        self.artifacts.log_artifact(str(self.file))

    def load(self, like):
        return torch.load(self.artifacts.download_artifacts(self.file.name, str(self.file.parent)))


class Distributed(Tool):
    def save(self, state):
        dcp.save(state, storage_writer=S3StorageWriter(REGION, self.uri, _PATH_STYLE), no_dist=True)

    def load(self, like):
        state = torch.utils._pytree.tree_map(torch.empty_like, like)
        dcp.load(state, storage_reader=S3StorageReader(REGION, self.uri, _PATH_STYLE), no_dist=True)
        return state


TOOLS = {
    "Milepost": Milepost,
    "s3torchconnector": Connector,
    "s3torchconnector, tuned": TunedConnector,
    "torch.save and boto3": Boto,
    "torch.distributed.checkpoint": Distributed,
    "MLflow artifacts": Mlflow,
}
