"""Reading one checkpoint: a lease on it, and the load pipeline's source, by way of signed URLs."""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from milepost._client import settings
from milepost._client.http import excerpt
from milepost._client.routes import RunClient
from milepost._client.transport import Refused
from milepost.errors import IntegrityError, RecorderError
from milepost_core.engine import loader
from milepost_core.engine.buffers import Buffer, Scratch
from milepost_core.engine.reader import ChunkCache, ChunkSource, ManifestReader
from milepost_core.engine.tensors import Write
from milepost_core.engine.window import Attempt
from milepost_core.format.boxes import Box
from milepost_core.format.chunk import Bytes
from milepost_core.format.manifest import Manifest
from milepost_core.format.views import View
from milepost_core.protocol.catalog import Lease, Selector
from milepost_core.protocol.retry import repeating

# The next URLs are asked for while half of the last are still to be used.
_URLS_AT_A_TIME = 128


class Checkpoint:
    """An entry that stays readable, whatever is deleted meanwhile."""

    def __init__(self, lease: Lease, source: ChunkSource, view: View) -> None:
        self.entry, self.source, self.view = lease.entry, source, view

    @functools.cached_property
    def manifest(self) -> Manifest:
        """With the chunks of every tensor, for which all the parts of a joint save are read."""
        return self.view.locate()

    def read(
        self,
        sinks: Mapping[tuple[int, Box], Write],
        cache: ChunkCache,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        wanted, scratch = loader.into_boxes(self.manifest, sinks), Scratch(settings.buffer_bytes())
        loader.read(self.manifest, wanted, self.source, cache, scratch, advance)


@contextlib.contextmanager
def opened(
    client: RunClient,
    selector: Selector,
    place: tuple[int, int] | None = None,
    files: Callable[[str], bool] | None = None,
) -> Iterator[Checkpoint]:
    """`place` and `files` are those of a `JointView`."""
    lease = client.take_lease(selector)
    source = _SignedChunks(client, lease.urls)
    try:
        with client.renewing(lambda brief: brief.renew_lease(lease.id), lease.lease_secs):
            yield Checkpoint(lease, source, ManifestReader(source).view(lease.manifest, place, files))
    except IntegrityError as error:
        raise IntegrityError(f"{client.address}@{lease.entry.version} cannot be read: {error}") from error
    finally:
        with contextlib.suppress(RecorderError):  # then it runs out
            client.briefly().end_lease(lease.id)


class _SignedChunks(ChunkSource):
    def __init__(self, client: RunClient, urls: Mapping[str, str]) -> None:
        self._client, self._urls = client, dict(urls)
        self._expected: list[str] = []
        self._places: dict[str, int] = {}
        self._signed_to = 0
        self._signing = threading.Lock()

    def expect(self, digests: Sequence[str]) -> None:
        self._expected, self._signed_to = [digest for digest in digests if digest not in self._urls], 0
        self._places = {digest: place for place, digest in enumerate(self._expected)}

    def fetch(self, digest: str, buffer: Buffer, attempt: Attempt) -> Bytes:
        def once() -> Bytes:
            reply = self._client.signed("GET", self._url(digest, attempt), {}, attempt, into=buffer)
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

    def _url(self, digest: str, attempt: Attempt) -> str:
        """A URL is used once. A second try gets a new one: it may have expired, or the chunk healed."""
        # A base may also be a chunk that is expected much later.
        place = self._places.get(digest, math.inf)
        if place < self._signed_to + 2 * _URLS_AT_A_TIME and self._signing.acquire(
            blocking=place >= self._signed_to
        ):
            try:
                while self._signed_to < min(place + _URLS_AT_A_TIME // 2, len(self._expected)):
                    attempt.check()
                    wanted = self._expected[self._signed_to : self._signed_to + _URLS_AT_A_TIME]
                    self._urls.update(self._client.sign_gets(wanted).urls)
                    self._signed_to += len(wanted)
            finally:
                self._signing.release()
        if url := self._urls.pop(digest, None):
            return url
        attempt.check()
        urls = self._client.sign_gets([digest]).urls
        if digest not in urls:
            raise IntegrityError("the service does not have it")
        url = urls.pop(digest)
        self._urls.update(urls)  # its base's
        return url
