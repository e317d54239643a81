"""An S3 prefix as the source of an import. Only an import from S3 loads this module, and boto3."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import boto3
from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from milepost._importing.report import ImportReport
from milepost._importing.sources import File, Store
from milepost._progress import progress
from milepost.errors import AuthError, InvalidRequest, NotFound, ServiceUnavailable
from milepost_core.files.source import Source

# A parser reads a header in many small pieces, which should not each be a request.
_BLOCK_BYTES, _BLOCKS_KEPT = 256 << 10, 8
_BY_STATUS = {400: InvalidRequest, 401: AuthError, 403: AuthError, 404: NotFound, 412: InvalidRequest}


class Bucket(Store):
    def __init__(self, url: str, report: ImportReport) -> None:
        self._url, self.files, self._keys = url, {}, dict[str, str]()
        self._bucket, _, prefix = url.partition("://")[2].rstrip("/").partition("/")
        has_own = any(map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")))
        endpoint = None if has_own else os.environ.get("MILEPOST_S3_ENDPOINT") or None
        with self._explaining():
            self._s3 = boto3.Session().client("s3", endpoint_url=endpoint)
            for page in self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix
            ):
                for found in page.get("Contents", []):
                    key = found["Key"]
                    rest = key.removeprefix(prefix) if prefix else f"/{key}"
                    # `run-1` does not hold `run-10/`, and a key that ends in a slash stands for a folder.
                    if rest[:1] not in ("", "/") or key.endswith("/"):
                        continue
                    path = (prefix.rpartition("/")[2] or self._bucket) + rest
                    if {"", ".", ".."} & set(path.split("/")):
                        report.skip(path, "its key cannot be a file's path")
                        continue
                    self.files[path] = File(found["Size"], found["LastModified"].timestamp(), found["ETag"])
                    self._keys[path] = key
        if not self.files:
            raise NotFound(f"there is nothing under {url}")

    def close(self) -> None:
        self._s3.close()

    @contextlib.contextmanager
    def opened(self, path: str) -> Iterator[Source]:
        file = self.files[path]

        def get(start: int, length: int) -> bytes:
            span = f"bytes={start}-{min(start + length, file.size) - 1}"
            with self._explaining():
                reply = self._s3.get_object(
                    Bucket=self._bucket, Key=self._keys[path], Range=span, IfMatch=file.stamp
                )
                return reply["Body"].read()

        block = functools.lru_cache(_BLOCKS_KEPT)(lambda number: get(number * _BLOCK_BYTES, _BLOCK_BYTES))

        def read(offset: int, out: memoryview) -> None:
            number, within = divmod(offset, _BLOCK_BYTES)
            if within + len(out) > _BLOCK_BYTES:
                out[:] = get(offset, len(out))
            elif len(out):
                out[:] = block(number)[within : within + len(out)]

        yield Source(file.size, read)

    def current(self, path: str) -> File:
        with self._explaining():
            found = self._s3.head_object(Bucket=self._bucket, Key=self._keys[path])
        return File(found["ContentLength"], self.files[path].modified_at, found["ETag"])

    def _place(self, path: str, target: Path) -> None:
        with self._explaining(), progress(f"downloading {target.name}", self.files[path].size) as advance:
            self._s3.download_file(self._bucket, self._keys[path], str(target), Callback=advance)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            kind = _BY_STATUS.get(error.response["ResponseMetadata"]["HTTPStatusCode"], ServiceUnavailable)
            raise kind(f"cannot read {self._url}: {error}") from None
        except NoCredentialsError:
            raise AuthError(
                f"cannot read {self._url} without credentials; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            ) from None
        except (BotoCoreError, Boto3Error) as error:
            raise ServiceUnavailable(f"cannot read {self._url}: {error}") from None
