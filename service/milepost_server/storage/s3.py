"""A store in an S3-compatible bucket."""

import contextlib
import itertools
import os
import secrets
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import boto3
import botocore.config
from botocore.awsrequest import AWSPreparedRequest, AWSResponse
from botocore.exceptions import BotoCoreError, ClientError
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies

from milepost_core.protocol import uploads
from milepost_core.protocol.errors import InvalidRequest, ServiceUnavailable
from milepost_core.protocol.uploads import ChecksumKind
from milepost_server.storage.s3_urls import Signer
from milepost_server.storage.store import in_parallel

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_CONNECTIONS = 32
_HEADERS = {"crc32": "x-amz-checksum-crc32", "md5": "Content-MD5"}


@contextlib.contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise ServiceUnavailable(f"the S3 store is not usable: {error}") from error


class S3Store:
    def __init__(
        self,
        bucket: str,
        prefix: str,
        endpoint: str | None,
        public_endpoint: str | None,
        checksum: ChecksumKind | Literal["auto"],
    ) -> None:
        self._bucket, self._prefix = bucket, f"{prefix}/" if prefix else ""
        with _reaching():
            session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
            self._client = _connect(session, endpoint)
            # boto3 follows AWS to a bucket's region for its own requests, but not for signed URLs.
            if (region := self._ensure_bucket()) and not endpoint:
                session = boto3.Session(region_name=region)
                self._client = _connect(session, endpoint)
            credentials = session.get_credentials()
            self._own = self._public = Signer(self._client, credentials, bucket, self._prefix)
            # The host is part of the signature, so URLs for clients need a signer of their own.
            if public_endpoint:
                self._public = Signer(_connect(session, public_endpoint), credentials, bucket, self._prefix)
            trusted: Any = os.environ.get("AWS_CA_BUNDLE") or True
            self._http = URLLib3Session(trusted, get_environ_proxies(self._own.origin), 10, _CONNECTIONS)
            self.checksum: ChecksumKind = self._cheapest_checksum() if checksum == "auto" else checksum

    def sign_put(self, key: str, size: int, checksum: str, ttl_secs: int) -> tuple[str, dict[str, str]]:
        if len(checksum) != len(uploads.checksum(self.checksum, b"")):
            raise InvalidRequest(f"this store needs the {self.checksum} of each object")
        headers = {_HEADERS[self.checksum]: checksum}
        with _reaching():
            return self._public.url("PUT", key, ttl_secs, headers | {"Content-Length": str(size)}), headers

    def sign_get(self, key: str, ttl_secs: int) -> str:
        with _reaching():
            return self._public.url("GET", key, ttl_secs)

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        with _reaching():
            return in_parallel(self._size, keys)

    def get(self, key: str, length: int | None = None) -> bytes | None:
        wanted = self._object(key) | ({"Range": f"bytes=0-{length - 1}"} if length else {})
        with _reaching():
            try:
                return self._client.get_object(**wanted)["Body"].read()
            except self._client.exceptions.NoSuchKey:
                return None

    def listing(self, prefix: str, limit: int | None = None) -> Iterator[tuple[str, int]]:
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=self._prefix + prefix, PaginationConfig={"PageSize": limit or 1000}
        )
        with _reaching():
            for found in itertools.islice(
                (each for page in pages for each in page.get("Contents", [])), limit
            ):
                if not found["Key"].endswith("/"):  # some stores list their empty folders
                    yield found["Key"].removeprefix(self._prefix), found["Size"]

    def put(self, key: str, data: bytes) -> None:
        with _reaching():
            self._client.put_object(**self._object(key), Body=data, ContentMD5=uploads.checksum("md5", data))

    def delete(self, keys: Sequence[str]) -> list[str]:
        """Only a key that the store names is gone: MinIO acts on a request that was damaged on the way."""
        doomed: Any = {"Objects": [{"Key": self._prefix + key} for key in keys]}
        with _reaching():
            answer = self._client.delete_objects(Bucket=self._bucket, Delete=doomed)
        errors = {error.get("Key"): error.get("Code") for error in answer.get("Errors", [])}
        # Some stores count a key that was never written as an error.
        named = {key for key, code in errors.items() if code == "NoSuchKey"}
        named |= {deleted.get("Key") for deleted in answer.get("Deleted", [])}
        if not (gone := [key for key in keys if self._prefix + key in named]):
            cause = next(iter(errors.values()), "it names none of them")
            raise ServiceUnavailable(f"the S3 store refuses to delete objects: {cause}")
        return gone

    def tidy(self) -> None:
        """Nothing to do: a PUT that is cut short leaves nothing."""

    def _object(self, key: str) -> Any:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _send(self, method: str, key: str, headers: Any, body: bytes | None = None) -> AWSResponse:
        """One try, by a signed URL."""
        url = self._own.url(method, key, 60, headers)
        return self._http.send(AWSPreparedRequest(method, url, headers, body, False))

    def _size(self, key: str) -> int | None:
        # Every chunk of every save comes here. boto3, which retries and explains, is for when that fails.
        with contextlib.suppress(BotoCoreError, KeyError, ValueError):
            if (answer := self._send("HEAD", key, {})).status_code == 200:
                return int(answer.headers["Content-Length"])
        try:
            return self._client.head_object(**self._object(key))["ContentLength"]
        except ClientError as error:
            if _status(error) == 404:
                return None
            raise

    def _ensure_bucket(self) -> str | None:
        """Returns the region that the store says an existing bucket is in."""
        try:
            return _region(self._client.head_bucket(Bucket=self._bucket))
        except ClientError as error:
            # A role confined to its prefix may be refused here. Wrong credentials fail again, more clearly.
            if _status(error) != 404:
                return _region(error.response)
        region = self._client.meta.region_name
        place: Any = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        try:
            self._client.create_bucket(Bucket=self._bucket, **({} if region == "us-east-1" else place))
        except ClientError as refusal:
            if _status(refusal) != 409:  # another replica was quicker
                raise
        return None

    def _cheapest_checksum(self) -> ChecksumKind:
        """CRC32 costs a third of MD5, but some stores accept it without checking. So send a wrong one."""
        key, body = f"_milepost/probe-{secrets.token_hex(8)}", b"probe"

        def accepted(summed: bytes) -> bool:
            # By a signed URL, as clients will: a store may check those less strictly than other requests.
            headers = {_HEADERS["crc32"]: uploads.checksum("crc32", summed)}
            return 200 <= self._send("PUT", key, headers, body).status_code < 300

        enforced = not accepted(b"other") and accepted(body)
        self._client.delete_object(**self._object(key))
        return "crc32" if enforced else "md5"


def _connect(session: boto3.Session, endpoint: str | None) -> "S3Client":
    config = botocore.config.Config(
        signature_version="s3v4",
        s3={"addressing_style": "path" if endpoint else "virtual"},
        # Many compatible stores reject the checksums that boto3 would otherwise add.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        max_pool_connections=_CONNECTIONS,
        connect_timeout=5,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": 2},
    )
    client = session.client("s3", session.region_name or "us-east-1", endpoint_url=endpoint, config=config)
    client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
    return client


def _add_md5(request: Any, **_: Any) -> None:
    """boto3 no longer sends this header with DeleteObjects, and some stores insist on it."""
    if "Content-MD5" not in request.headers:
        request.headers["Content-MD5"] = uploads.checksum("md5", request.body)


def _region(answer: Any) -> str | None:
    region: str | None = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return region


def _status(error: ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]
