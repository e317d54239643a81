"""Signs URLs for a bucket's objects, as boto3 does but far more cheaply: each chunk of a save needs two."""

import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, quote, urlsplit

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_ALGORITHM = "AWS4-HMAC-SHA256"
_USUAL_PORTS = {"http": ":80", "https": ":443"}


class Signer:
    def __init__(self, client: "S3Client", credentials: Any, bucket: str, prefix: str) -> None:
        """One URL from the client shows the bucket's address and the signature's scope."""
        sample = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": f"{prefix}k"})
        parts = urlsplit(sample)
        self.origin, self._folder = f"{parts.scheme}://{parts.netloc}", parts.path.removesuffix("k")
        self._host = parts.netloc.lower().removesuffix(_USUAL_PORTS[parts.scheme])
        self._scope = parse_qs(parts.query)["X-Amz-Credential"][0].split("/")[-3:]
        self._credentials = credentials

    def url(self, method: str, key: str, ttl_secs: int, headers: Mapping[str, str] | None = None) -> str:
        """By Signature Version 4. It serves only a request with these headers."""
        keys = self._credentials.get_frozen_credentials()  # temporary ones are renewed here
        now, path = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), self._folder + quote(key)
        scope = [now[:8], *self._scope]
        bound = sorted([("host", self._host), *((name.lower(), v) for name, v in (headers or {}).items())])
        names = ";".join(name for name, _ in bound)
        terms = {  # in the order of their names
            "Algorithm": _ALGORITHM,
            "Credential": "/".join([keys.access_key, *scope]),
            "Date": now,
            "Expires": str(ttl_secs),
            "Security-Token": keys.token,
            "SignedHeaders": names,
        }
        query = "&".join(f"X-Amz-{name}={quote(value, safe='')}" for name, value in terms.items() if value)
        lines = "".join(f"{name}:{value}\n" for name, value in bound)
        request = hashlib.sha256("\n".join([method, path, query, lines, names, "UNSIGNED-PAYLOAD"]).encode())
        signature = f"AWS4{keys.secret_key}".encode()
        for part in (*scope, "\n".join([_ALGORITHM, now, "/".join(scope), request.hexdigest()])):
            signature = hmac.new(signature, part.encode(), "sha256").digest()
        return f"{self.origin}{path}?{query}&X-Amz-Signature={signature.hex()}"
