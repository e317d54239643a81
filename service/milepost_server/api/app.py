"""Puts the routes together."""

import importlib.metadata
from dataclasses import dataclass
from typing import Literal

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse

from milepost_core.protocol.catalog import Problem
from milepost_server import metrics
from milepost_server.api import (
    aliases,
    assets,
    blobs,
    checkpoints,
    consequences,
    dashboard,
    digests,
    downloads,
    file_downloads,
    file_uploads,
    following,
    links,
    projects,
    recoded,
    routing,
    runs,
    search,
    sign_in,
    telemetry,
    uploads,
    webhooks,
)
from milepost_server.api.waiting import Waiting
from milepost_server.auth.sessions import Sessions
from milepost_server.service import Service
from milepost_server.storage.folder import FolderStore


@dataclass(frozen=True)
class Health:
    status: Literal["ok"]


def create_app(service: Service, admin_token: str) -> FastAPI:
    app = FastAPI(
        title="Milepost",
        summary="Checkpoint storage for ML training.",
        version=importlib.metadata.version("milepost"),
        docs_url=None,  # FastAPI's own page would run a CDN's script beside the dashboard's session
        redoc_url=None,
        redirect_slashes=False,
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service, app.state.admin_token = service, admin_token
    app.state.sessions = Sessions(service.database, admin_token)
    routing.answer_errors_with_problems(app)
    app.state.waiting = Waiting(service.database, following.probes(service))
    digests.guard_bodies(app)
    for module in (uploads, downloads, telemetry, checkpoints, file_uploads, file_downloads, runs, projects):
        app.include_router(module.router)
    for module in (following, links, search, aliases, webhooks):
        app.include_router(module.router)
    for module in (assets, sign_in, dashboard, consequences, recoded):
        app.include_router(module.router, include_in_schema=False)
    app.include_router(links.signed, include_in_schema=False)
    if isinstance(service.store, FolderStore):
        app.include_router(blobs.router(service.store, service.urls))

    @app.get("/healthz", tags=["service"])
    async def check_alive() -> Health:
        """The process is up."""
        return Health("ok")

    @app.get("/readyz", tags=["service"], responses={503: {"model": Problem, "description": "It could not."}})
    def check_ready() -> Health:
        """A save could succeed: the database and the store take writes, and belong together."""
        service.check_ready()
        return Health("ok")

    @app.get("/metrics", tags=["service"], response_class=PlainTextResponse)
    def get_service_metrics() -> PlainTextResponse:
        """Totals for Prometheus. They name no project."""
        return PlainTextResponse(metrics.render(service), media_type=metrics.CONTENT_TYPE)

    return app
