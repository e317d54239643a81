"""Reading one checkpoint: a lease on it, and the load pipeline's source, by way of signed URLs."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from milepost._client.http import excerpt
from milepost._client.routes import RunClient
from milepost._client.transport import Refused
from milepost.errors import IntegrityError, RecorderError
from milepost_core.engine import reader
from milepost_core.engine.reader import ChunkCache, ChunkSource
from milepost_core.engine.tensors import Write
from milepost_core.engine.workers import Buffer
from milepost_core.format.boxes import Box
from milepost_core.format.chunk import Bytes
from milepost_core.protocol.catalog import Lease, Selector
from milepost_core.protocol.retry import repeating

_URLS_AT_A_TIME = 64


class Checkpoint:
    """An entry that stays readable, whatever is deleted meanwhile."""

    def __init__(self, client: RunClient, lease: Lease) -> None:
        self.entry = lease.entry
        self.source = _SignedChunks(client)
        self.manifest = reader.read_manifest(self.source, lease.manifest)

    def read(
        self,
        sinks: Mapping[tuple[int, Box], Write],
        cache: ChunkCache,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        reader.read(self.manifest, reader.into_boxes(self.manifest, sinks), self.source, cache, advance)


@contextlib.contextmanager
def opened(client: RunClient, selector: Selector) -> Iterator[Checkpoint]:
    lease = client.take_lease(selector)
    try:
        with client.renewing(lambda brief: brief.renew_lease(lease.id), lease.lease_secs):
            yield Checkpoint(client, lease)
    except IntegrityError as error:
        raise IntegrityError(f"{client.address}@{lease.entry.version} cannot be read: {error}") from error
    finally:
        with contextlib.suppress(RecorderError):  # then it runs out
            client.briefly().end_lease(lease.id)


class _SignedChunks(ChunkSource):
    def __init__(self, client: RunClient) -> None:
        self._client = client
        self._urls: dict[str, str] = {}
        self._expected: list[str] = []
        self._places: dict[str, int] = {}
        self._lock = threading.Lock()

    def expect(self, digests: Sequence[str]) -> None:
        self._expected = list(digests)
        self._places = {digest: place for place, digest in enumerate(digests)}

    def fetch(self, digest: str, buffer: Buffer) -> Bytes:
        def once() -> Bytes:
            reply = self._client.signed("GET", self._url(digest), {}, into=buffer)
            if reply.ok:
                return np.frombuffer(reply.body, np.uint8)
            # A proxy's 404 says nothing about what is stored.
            if reply.status == 404 and re.search(b'NoSuchKey|"not_found"', reply.body):
                raise IntegrityError("the store does not have it")
            raise Refused(f"the store does not give out the chunks: it answers {excerpt(reply)}")

        return repeating(once, Refused)

    def distrust(self, digest: str) -> None:
        with contextlib.suppress(RecorderError):  # the load's own error matters more
            self._client.inspect_chunk(digest)

    def _url(self, digest: str) -> str:
        """A URL is used once. A second try gets a new one: it may have expired, or the chunk healed."""
        with self._lock:
            if digest not in self._urls:
                place = self._places.get(digest, len(self._expected))
                wanted = [digest, *self._expected[place + 1 : place + _URLS_AT_A_TIME]]
                self._urls |= self._client.sign_gets(wanted).urls
            if digest not in self._urls:
                raise IntegrityError("the service does not have it")
            return self._urls.pop(digest)
