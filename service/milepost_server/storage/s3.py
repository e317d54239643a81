"""A store in an S3-compatible bucket."""

import contextlib
import heapq
import itertools
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import boto3
import botocore.config
from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest, AWSResponse
from botocore.exceptions import BotoCoreError, ClientError
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies

from milepost_core.protocol import uploads
from milepost_core.protocol.errors import ServiceUnavailable
from milepost_core.protocol.proxies import is_exempt
from milepost_core.protocol.retry import Transient, retrying
from milepost_core.protocol.uploads import ChecksumKind
from milepost_server.disk import Disk
from milepost_server.settings import Settings
from milepost_server.storage.gate import Gate
from milepost_server.storage.s3_urls import Signer
from milepost_server.storage.store import in_parallel

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_T = TypeVar("_T")
_CONNECTIONS = 32
_HEADERS = {"crc32": "x-amz-checksum-crc32", "md5": "Content-MD5"}
# A request's own client retries for longer, so this need only outlast a few 503s.
_RETRY_SECS = 3
_PROBE_SECS = 300
# To connect, and then for each read.
_TIMEOUT_SECS: Any = (5, 30)


@contextlib.contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise ServiceUnavailable(_unusable(error)) from None


def _unusable(error: Exception) -> str:
    """The message reaches clients and the log, so it must not have a URL's signature."""
    return "the S3 store is not usable: " + re.sub(r'\?X-Amz-[^\s"]*', "", str(error))


def _retried(call: Callable[[], _T], budget_secs: float = _RETRY_SECS) -> _T:
    def once() -> _T:
        try:
            return call()
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        ) as error:
            timed_out = isinstance(error, exceptions.ConnectTimeoutError | exceptions.ReadTimeoutError)
            raise Transient(_unusable(error), timed_out=timed_out) from None
        except ClientError as error:
            if _may_pass(_status(error)):
                raise Transient(_unusable(error)) from None
            raise

    return retrying(once, budget_secs)


class S3Store:
    disk: Disk | None = None
    keeps_versions = False

    def __init__(self, bucket: str, prefix: str, settings: Settings, read_only: bool = False) -> None:
        self._bucket, self._prefix, self._gate = bucket, f"{prefix}/" if prefix else "", Gate()
        endpoint, addressing = settings.s3_endpoint, settings.s3_addressing
        with _reaching():
            session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
            self._client = _connect(session, endpoint, addressing)
            # boto3 follows a store to a bucket's region for its own requests, but not for signed URLs.
            if (region := _retried(lambda: self._find_bucket(create=not read_only))) and not (
                endpoint and session.region_name
            ):
                session = boto3.Session(region_name=region)
                self._client = _connect(session, endpoint, addressing)
            credentials = session.get_credentials()
            self._own = self._public = Signer(self._client, credentials, bucket, self._prefix)
            # The host is part of the signature, so URLs for clients need a signer of their own.
            if settings.s3_public_endpoint:
                public = _connect(session, settings.s3_public_endpoint, addressing)
                self._public = Signer(public, credentials, bucket, self._prefix)
            trusted: Any = os.environ.get("AWS_CA_BUNDLE") or True
            self._http = URLLib3Session(trusted, _proxies(self._own.origin), _TIMEOUT_SECS, _CONNECTIONS)
            chosen = "md5" if read_only else settings.s3_checksum  # to find the cheapest takes a write
            self.checksum: ChecksumKind = self._cheapest_checksum() if chosen == "auto" else chosen
        self._probe_at = 0.0

    def check(self, key: str) -> None:
        """It writes only now and then, or after a write has failed, since each may leave a version behind."""
        self.sizes([key])
        if time.monotonic() >= self._probe_at:
            with self._gate, _reaching():
                answer = self._probe(self.checksum, b"probe", _RETRY_SECS)
            if answer.status_code >= 300:
                code = re.search(r"<Code>(\w+)", answer.text)
                raise ServiceUnavailable(
                    f"the S3 store refuses a signed URL with {answer.status_code} {code[1] if code else ''}; "
                    "check AWS_REGION, MILEPOST_S3_ADDRESSING and the service's permissions"
                )
            self._probe_at = time.monotonic() + _PROBE_SECS

    def sign_put(self, key: str, size: int, checksum: str, ttl_secs: int) -> tuple[str, dict[str, str]]:
        """The checksum may be of either kind, since the client may have asked another replica."""
        headers = {_HEADERS["crc32" if len(checksum) == 8 else "md5"]: checksum}
        with _reaching():
            return self._public.url("PUT", key, ttl_secs, headers | {"Content-Length": str(size)}), headers

    def sign_get(self, key: str, ttl_secs: int) -> str:
        with _reaching():
            return self._public.url("GET", key, ttl_secs)

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        return in_parallel(lambda key: self._call(lambda: self._size(key)), keys)

    def get(self, key: str, length: int | None = None) -> bytes | None:
        wanted = self._object(key) | ({"Range": f"bytes=0-{length - 1}"} if length else {})

        def read() -> bytes | None:
            if length is None and (answer := self._try_directly("GET", key, {})):
                return answer.content
            try:
                return self._client.get_object(**wanted)["Body"].read()
            except self._client.exceptions.NoSuchKey:
                return None

        return self._call(read)

    def listing(self, prefix: str, limit: int | None = None) -> Iterator[tuple[str, int]]:
        found = self._list(prefix, limit or 1000)
        if limit is None:
            return found
        first = list(itertools.islice(found, limit))
        # S3 Express, for one, lists in no order. The first keys are then known only at the end.
        if first != sorted(first) or _is_directory_bucket(self._bucket):
            first = heapq.nsmallest(limit, self._list(prefix, 1000))
        return iter(first)

    def put(self, key: str, data: bytes) -> None:
        checksum = uploads.checksum(self.checksum, data)
        summed = {"ChecksumCRC32" if self.checksum == "crc32" else "ContentMD5": checksum}

        def write() -> None:
            if not self._try_directly("PUT", key, {_HEADERS[self.checksum]: checksum}, data):
                self._client.put_object(**self._object(key) | summed, Body=data)

        try:
            self._call(write)
        except ServiceUnavailable:
            self._probe_at = 0
            raise

    def delete(self, keys: Sequence[str]) -> list[str]:
        """Only a key that the store names is gone: MinIO acts on a request that was damaged on the way."""
        doomed: Any = {"Objects": [{"Key": self._prefix + key} for key in keys]}
        answer = self._call(lambda: self._client.delete_objects(Bucket=self._bucket, Delete=doomed))
        self.keeps_versions = any(deleted.get("DeleteMarker") for deleted in answer.get("Deleted", []))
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

    def _call(self, call: Callable[[], _T]) -> _T:
        with self._gate, _reaching():
            return _retried(call)

    def _list(self, prefix: str, page_size: int) -> Iterator[tuple[str, int]]:
        wanted: Any = {"Bucket": self._bucket, "Prefix": self._prefix + prefix, "MaxKeys": page_size}
        while True:
            page = self._call(lambda: self._client.list_objects_v2(**wanted))
            for found in page.get("Contents", []):
                if not found["Key"].endswith("/"):  # some stores list their empty folders
                    yield found["Key"].removeprefix(self._prefix), found["Size"]
            if not page.get("IsTruncated"):
                return
            wanted["ContinuationToken"] = page["NextContinuationToken"]

    def _object(self, key: str) -> Any:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _send(self, method: str, key: str, headers: Any, body: bytes | None = None) -> AWSResponse:
        """One try, by a signed URL."""
        url = self._own.url(method, key, 60, headers)
        return self._http.send(AWSPreparedRequest(method, url, headers, body, False))

    def _try_directly(
        self, method: str, key: str, headers: Any, body: bytes | None = None
    ) -> AWSResponse | None:
        """Every save comes here. boto3, which explains but costs far more, is for when the store refuses."""
        answer = self._send(method, key, headers, body)
        is_whole = method != "GET" or answer.headers.get("Content-Length") == str(len(answer.content))
        return answer if answer.status_code == 200 and is_whole else None

    def _size(self, key: str) -> int | None:
        with contextlib.suppress(KeyError, ValueError):
            if answer := self._try_directly("HEAD", key, {}):
                return int(answer.headers["Content-Length"])
        try:
            return self._client.head_object(**self._object(key))["ContentLength"]
        except ClientError as error:
            if _status(error) == 404:
                return None
            raise

    def _find_bucket(self, create: bool) -> str | None:
        """Returns the region that the store says an existing bucket is in."""
        try:
            return _region(self._client.head_bucket(Bucket=self._bucket))
        except ClientError as error:
            # A role confined to its prefix may be refused here. Wrong credentials fail again, more clearly.
            if _may_pass(_status(error)):
                raise
            if _status(error) != 404 or not create:
                return _region(error.response)
        region = self._client.meta.region_name
        place: Any = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        try:
            self._client.create_bucket(Bucket=self._bucket, **({} if region == "us-east-1" else place))
        except ClientError as refusal:
            if _status(refusal) != 409:  # another replica was quicker
                raise
        with contextlib.suppress(ClientError):
            return _region(self._client.head_bucket(Bucket=self._bucket))
        return None

    def _cheapest_checksum(self) -> ChecksumKind:
        """CRC32 costs a third of MD5, but some stores accept it without checking. So send a wrong one."""
        wrong = self._probe("crc32", b"other", 30)
        is_checked = wrong.status_code == 400 and re.search("Digest|Checksum", wrong.text)
        return "crc32" if is_checked and self._probe("crc32", b"probe", 30).status_code < 300 else "md5"

    def _probe(self, kind: ChecksumKind, summed: bytes, budget_secs: float) -> AWSResponse:
        """The store's real answer to a PUT by a signed URL, which it may check less strictly than others."""
        key, headers = (
            f"_milepost/probe-{secrets.token_hex(8)}",
            {_HEADERS[kind]: uploads.checksum(kind, summed)},
        )

        def put() -> AWSResponse:
            if _may_pass((answer := self._send("PUT", key, headers, b"probe")).status_code):
                raise Transient(f"the S3 store is not usable: it answers {answer.status_code}")
            return answer

        answer = _retried(put, budget_secs)
        if answer.status_code < 300:
            _retried(lambda: self._client.delete_object(**self._object(key)), budget_secs)
        elif answer.status_code in (401, 403):  # with wrong credentials, boto3's error says more
            _retried(
                lambda: self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
            )
        return answer


def _connect(session: boto3.Session, endpoint: str | None, addressing: str = "auto") -> "S3Client":
    style: Any = addressing if addressing != "auto" else "path" if endpoint else "virtual"
    config = botocore.config.Config(
        signature_version="s3v4",
        s3={"addressing_style": style},
        # Many compatible stores reject the checksums that boto3 would otherwise add.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        max_pool_connections=_CONNECTIONS,
        connect_timeout=_TIMEOUT_SECS[0],
        read_timeout=_TIMEOUT_SECS[1],
        retries={"mode": "standard", "total_max_attempts": 1},
        proxies=_proxies(endpoint) if endpoint else None,
    )
    client = session.client("s3", session.region_name or "us-east-1", endpoint_url=endpoint, config=config)
    client.meta.events.register("before-sign.s3.DeleteObjects", _use_md5)
    return client


def _proxies(url: str) -> Any:
    return {} if is_exempt(urlsplit(url).netloc) else get_environ_proxies(url)


def _use_md5(request: Any, **_: Any) -> None:
    """boto3 sends DeleteObjects with a CRC32. Some stores insist on an MD5, and some refuse to get both."""
    if "Content-MD5" not in request.headers and not _is_directory_bucket(request.url):
        del request.headers[_HEADERS["crc32"]], request.headers["x-amz-sdk-checksum-algorithm"]
        request.headers["Content-MD5"] = uploads.checksum("md5", request.body)


def _is_directory_bucket(name: str) -> bool:
    """AWS reserves this suffix for S3 Express, which takes no MD5."""
    return "--x-s3" in name


def _may_pass(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def _region(answer: Any) -> str | None:
    region: str | None = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return region


def _status(error: ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]
