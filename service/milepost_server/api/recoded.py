"""The signed URLs of chunks that are recoded for an older client. They take no token."""

from fastapi import APIRouter, Request, Response

from milepost_core.protocol.fields import Digest, Name
from milepost_server.usecases import recoding

router = APIRouter()


@router.get(f"/{recoding.ROUTE}/{{project}}/{{uid}}/{{digest}}")
def get_recoded(
    request: Request, project: Name, uid: str, digest: Digest, expires: int, signature: str
) -> Response:
    data = recoding.in_format_1(request.app.state.service, project, uid, digest, expires, signature)
    return Response(data, media_type="application/octet-stream")
