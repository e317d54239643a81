"""The service's own token, which reaches every project."""

import contextlib
import os
import tempfile

from milepost_core.protocol.errors import InvalidRequest
from milepost_server.auth.bearers import new_secret
from milepost_server.settings import Settings


def admin_token(settings: Settings) -> str:
    """The configured token, or else the one in the data folder, made at the first start."""
    if settings.admin_token:
        return settings.admin_token.get_secret_value()
    path = settings.data_dir / "admin-token"
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # mode 0600
                print(new_secret(), file=draft, flush=True)
                os.fsync(draft.fileno())
                # A link, unlike a rename, fails if a second service has just made the token.
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
        token = path.read_text().strip()
    except (OSError, ValueError) as error:
        raise InvalidRequest(
            f"cannot keep the admin token in {path} ({error}); set MILEPOST_ADMIN_TOKEN"
        ) from error
    if len(token) < 16:
        raise InvalidRequest(f"{path} does not hold a token; delete it to have a new one made")
    return token
