import contextlib
import os
import signal
import uuid

import boto3
import botocore.config
import botocore.exceptions

from tests.rig.process import Server, answers, free_ports, program

_HINT = "run `make tools`, which gets it from conda-forge"
_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test-access", "AWS_SECRET_ACCESS_KEY": "test-secret-key"}


def client(env):
    """A boto3 client for the store that these service settings name."""
    config = botocore.config.Config(
        s3={"addressing_style": "path"}, request_checksum_calculation="when_required", proxies={}
    )
    return contextlib.closing(
        boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=env["MILEPOST_S3_ENDPOINT"],
            aws_access_key_id=env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=env["AWS_SECRET_ACCESS_KEY"],
            config=config,
        )
    )


class S3Server(Server):
    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def new_bucket(self):
        """Settings for a service, which makes the bucket itself."""
        storage = f"s3://test-{uuid.uuid4().hex}/some/prefix"
        return {"MILEPOST_STORAGE_URL": storage, "MILEPOST_S3_ENDPOINT": self.url, **_CREDENTIALS}


class Minio(S3Server):
    def __init__(self, folder, region="", certificates=None):
        """With `certificates`, a folder that holds public.crt and private.key, it speaks TLS."""
        self.certificates = certificates
        self.program, self.port, self.region = program("minio", _HINT), free_ports(), region
        super().__init__(folder)

    @property
    def url(self):
        return super().url.replace("http", "https") if self.certificates else super().url

    def launch(self):
        user, password = _CREDENTIALS.values()
        env = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": str(self.folder)}
        env |= dict.fromkeys(("MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"), "off")
        env["MINIO_SITE_REGION"] = self.region
        address = f"127.0.0.1:{self.port}"
        tls = ["--certs-dir", self.certificates] if self.certificates else []
        self.spawn(
            [self.program, "server", "--quiet", *tls, "--address", address, self.folder / "data"],
            env=os.environ | env,
        )

    def is_ready(self):
        return answers(f"{self.url}/minio/health/cluster")


class SeaweedFS(S3Server):
    stop_signal = signal.SIGKILL

    def __init__(self, folder):
        self.program = program("weed", _HINT)
        self.port = free_ports(1, 2, 3, *range(10000, 10004))  # each part also takes its port + 10000
        super().__init__(folder)

    def flags(self):
        return [
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=200", "-s3", "-s3.port.iceberg=0"),
        ]

    def credentials(self):
        return _CREDENTIALS

    def launch(self):
        ports = [
            f"-{part}.port={self.port + n}" for n, part in enumerate(("s3", "master", "volume", "filer"))
        ]
        command = [self.program, "server", *self.flags(), f"-dir={self.folder}", *ports]
        self.spawn(
            command, env=os.environ | self.credentials() | {"TMPDIR": str(self.folder)}, cwd=self.folder
        )

    def is_ready(self):
        if not answers(f"{self.url}/healthz"):
            return False
        with client(self.new_bucket() | self.credentials()) as s3:
            try:
                s3.list_buckets()
            except botocore.exceptions.ClientError:
                return False
        return True
