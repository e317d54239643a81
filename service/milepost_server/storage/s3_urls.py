"""Signs URLs for a bucket's objects. boto3's own call costs several times as much, and a chunk needs two."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, quote, urlsplit

from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class Signer:
    def __init__(self, client: "S3Client", credentials: Any, bucket: str, prefix: str) -> None:
        """One URL from the client shows the bucket's address and the signature's scope."""
        sample = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": f"{prefix}k"})
        parts = urlsplit(sample)
        self.origin, self._folder = f"{parts.scheme}://{parts.netloc}", parts.path.removesuffix("k")
        self._region, self._service = parse_qs(parts.query)["X-Amz-Credential"][0].split("/")[-3:-1]
        self._credentials = credentials

    def url(self, method: str, key: str, ttl_secs: int, headers: Mapping[str, str] | None = None) -> str:
        """The URL serves only a request with these headers."""
        keys = self._credentials.get_frozen_credentials()  # temporary ones are renewed here
        request = AWSRequest(method, self.origin + self._folder + quote(key), headers)
        S3SigV4QueryAuth(keys, self._service, self._region, ttl_secs).add_auth(request)
        return str(request.url)
