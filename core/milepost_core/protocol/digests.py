"""Content-Digest (RFC 9530), which both sides put on JSON: a damaged digit would otherwise still parse."""

import base64
import hashlib
import re

from milepost_core.protocol.errors import InvalidRequest

HEADER = "Content-Digest"
MISMATCH = "digest_mismatch"

_ALGORITHMS = {"sha-256": hashlib.sha256, "sha-512": hashlib.sha512}


def header_for(body: bytes | memoryview) -> str:
    return f"sha-256=:{base64.b64encode(hashlib.sha256(body).digest()).decode()}:"


class Check:
    """Compares a body with its header. As the RFC allows, other algorithms are ignored."""

    def __init__(self, header: str) -> None:
        given = re.findall(r"(sha-256|sha-512)=:([^:]*):", header, re.IGNORECASE | re.ASCII)
        expected = {name.lower(): value.rstrip("=") for name, value in given}
        self._digests = [(_ALGORITHMS[name](), value) for name, value in expected.items()]

    def update(self, part: bytes | memoryview) -> None:
        for digest, _ in self._digests:
            digest.update(part)

    def passes(self) -> bool:
        return all(
            base64.b64encode(digest.digest()).decode().rstrip("=") == value for digest, value in self._digests
        )

    def require(self) -> None:
        """Refuse a request whose body does not pass."""
        if not self.passes():
            raise InvalidRequest("the body does not match its Content-Digest", MISMATCH)
