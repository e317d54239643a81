"""Signed stand-ins for a token: a browser's session, the ticket that starts one, and a file's link.

They name their token and hold no part of it. Nothing is stored, so any replica can check them.
"""

import dataclasses
import hmac
import time
from typing import Literal, TypeAlias

from milepost_core.protocol.errors import AuthError
from milepost_server.auth.bearers import Bearer
from milepost_server.db import installation, tokens
from milepost_server.db.database import Database

Purpose: TypeAlias = Literal["session", "link", "download link"]


class Sessions:
    def __init__(self, database: Database, admin_token: str) -> None:
        signing_key = installation.read(database).signing_key
        self._database = database
        # With the admin token mixed in, a copy of the database is not enough to forge a session.
        self._key = hmac.digest(signing_key.encode(), admin_token.encode(), "sha256")
        # Browsers share cookies between ports, so two services on one host need two names.
        self.cookie = f"milepost-{self._signature('cookie')[:8]}"

    def issue(self, purpose: Purpose, bearer: Bearer, secs: int, subject: str = "") -> str:
        """It holds only for the same purpose and subject."""
        claim = f"{bearer.token_id or ''}.{int(time.time()) + secs}"
        return f"{claim}.{self._signature(f'{purpose}{subject}.{claim}')}"

    def check(self, purpose: Purpose, text: str, subject: str = "") -> Bearer:
        """Its token is looked up each time, so that one which is revoked or has expired ends it."""
        claim, _, signature = text.rpartition(".")
        advice, code = ("ask for a new one", "forbidden") if subject else ("sign in again", None)
        if not (
            text.isascii() and hmac.compare_digest(signature, self._signature(f"{purpose}{subject}.{claim}"))
        ):
            raise AuthError(f"the service does not know this {purpose}; {advice}", code)
        token_id, _, expires_at = claim.partition(".")
        if int(expires_at) <= time.time():
            raise AuthError(f"this {purpose} has expired; {advice}", code)
        bearer = Bearer.of(tokens.by_id(self._database, token_id)) if token_id else Bearer()
        # Never admin: a stolen cookie must not be able to make itself a token.
        return dataclasses.replace(bearer, ceiling="write")

    def _signature(self, text: str) -> str:
        return hmac.digest(self._key, text.encode(), "sha256").hex()
