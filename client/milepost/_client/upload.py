"""One upload: the save pipeline's sink, by way of signed URLs."""

import contextlib
from collections.abc import Callable, Collection, Sequence

from milepost._client.http import excerpt
from milepost._client.routes import RunClient
from milepost._client.transport import Refused
from milepost.errors import Conflict, RecorderError, ServiceUnavailable
from milepost_core.engine.window import Attempt
from milepost_core.format.chunk import Bytes
from milepost_core.protocol import uploads
from milepost_core.protocol.catalog import Entry
from milepost_core.protocol.retry import passing, repeating
from milepost_core.protocol.uploads import Commit, NewObject, Offer, OfferReply, Part, SignedPut, SignedPuts


class Uploader:
    def __init__(
        self,
        client: RunClient,
        upload_id: str,
        part: Part | None = None,
        on_bytes: Callable[[], None] = lambda: None,
    ) -> None:
        self._client, self._id, self._on_bytes = client, upload_id, on_bytes
        self._part, self._number = part, part.number if part else None
        opened = client.open_upload(upload_id)
        self.entry, self._checksum = opened.entry, opened.checksum
        self.formats: Collection[int] = opened.formats
        self._lease = contextlib.ExitStack()
        # The renewals also show the ranks that wait for this one that it lives.
        secs = min(opened.lease_secs, max(client.retry_secs, 4)) if part else opened.lease_secs
        self._lease.enter_context(client.renewing(lambda brief: brief.open_upload(upload_id), secs))

    def checksum(self, data: Bytes) -> str:
        return uploads.checksum(self._checksum, data.data)

    def offer(self, digests: Sequence[str], bases: Sequence[str]) -> OfferReply:
        return self._client.offer(self._id, Offer(list(digests), list(bases)), self._number)

    def reserve(self, objects: Sequence[NewObject]) -> SignedPuts:
        return self._client.sign_puts(self._id, list(objects), self._number)

    def put(self, new: NewObject, place: SignedPut, data: Bytes, attempt: Attempt) -> str | None:
        places = [place]

        def once() -> str | None:
            if not places:  # the last URL may have expired
                attempt.check()
                if new.digest in (signed := self.reserve([new])).stored:
                    return None
                if not signed.puts:
                    raise Conflict("the base of a difference has gone", "upload_incomplete")
                places.append(signed.puts[0])
            put = places.pop()
            reply = self._client.signed(
                "PUT", put.url, put.headers, attempt, data.data, on_part=self._on_bytes
            )
            if not reply.ok:
                raise Refused(f"the store does not take the chunks: it answers {excerpt(reply)}")
            return put.id

        return repeating(once, Refused)

    def confirm(self, ids: Sequence[str]) -> Sequence[str]:
        return self._client.confirm(self._id, list(ids)).absent

    def commit(self, wanted: Commit) -> Entry | None:
        try:
            if self._part:
                return self._client.commit_part(self._id, self._part, wanted).entry
            return self._client.commit(self._id, wanted)
        except ServiceUnavailable as error:
            raise ServiceUnavailable(
                f"{error}; the checkpoint may have been committed all the same"
            ) from None

    def close(self, failure: BaseException | None) -> None:
        """A part that may yet be sent from a spool must not end the save for the other ranks."""
        self._lease.close()
        with contextlib.suppress(RecorderError):  # then its lease runs out
            if failure and not self._part:
                self._client.briefly().abort(self._id)
            elif isinstance(failure, Exception) and not passing(failure):
                self._client.briefly().give_up(self._id, f"on rank {self._number}: {failure}")
