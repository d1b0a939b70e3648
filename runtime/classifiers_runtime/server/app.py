"""The endpoints of `classifiers-serve`."""

import hmac
import ipaddress
from importlib import resources
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from ..model import Model
from ..results import json_fields
from . import description
from .batching import Batcher
from .limits import Limits
from .metrics import Metrics
from .uploads import receive_uploads

TOKEN_VARIABLE = "CLASSIFIERS_SERVE_TOKEN"
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src blob: data:; style-src 'unsafe-inline'; "
    "script-src 'unsafe-inline'; frame-ancestors 'none'"
)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _admit(request: Request, token: str | None) -> None:
    """Requires the token if there is one, and otherwise a request that is meant for loopback."""
    if token:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode())):
            message = "Send the server's token, as the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    elif not is_loopback(request.url.hostname or ""):
        # Any web page could otherwise reach the server, by pointing a name of its own at loopback.
        raise HTTPException(
            403, f"To serve under another name than localhost, set {TOKEN_VARIABLE}."
        )


class _Predicting:
    """Answers the requests to /predict, and turns away those past the queue's limit."""

    def __init__(self, model: Model, limits: Limits, metrics: Metrics) -> None:
        self.model, self.limits, self.metrics = model, limits, metrics
        self.batcher, self.queued = Batcher(model, metrics.batch_size.observe), 0
        metrics.queue.set_function(lambda: self.queued)

    async def answer(self, request: Request, top_k: int) -> Response:
        if self.queued >= self.limits.max_queue:
            raise HTTPException(503, "The server is busy. Try again.", {"Retry-After": "1"})
        self.queued += 1
        try:
            with self.metrics.seconds.time():
                uploads = await receive_uploads(request, self.model, self.limits)
                results = await self.batcher.predict([(u.name, u.open) for u in uploads], top_k)
        finally:
            self.queued -= 1
        for result in results:
            outcome = "error" if result.error else "unknown" if result.unknown else "ok"
            self.metrics.images.labels(outcome).inc()
        if all(result.error for result in results):
            status = 413 if all(upload.is_too_large for upload in uploads) else 422
            raise HTTPException(status, "; ".join(f"{r.path}: {r.error}" for r in results))
        return JSONResponse([json_fields(result) for result in results])


def create_app(model: Model, limits: Limits, token: str | None) -> FastAPI:
    """Returns the ASGI application. With a `token`, only the page and /health are open to all."""
    # FastAPI's own documentation pages are off, since they load scripts from other sites.
    app = FastAPI(title="classifiers-serve", docs_url=None, redoc_url=None)
    metrics = Metrics()
    predicting = _Predicting(model, limits, metrics)
    page = (resources.files(__package__) / "page.html").read_text("utf-8")

    async def admit(request: Request) -> None:
        _admit(request, token)

    @app.post("/predict", openapi_extra=description.PREDICT)
    async def predict(request: Request, top_k: Annotated[int, Query(ge=1)] = 5) -> Response:
        """Returns a result for each image, in order. An unreadable image's has an `error`."""
        status = 500
        try:
            _admit(request, token)
            response, status = await predicting.answer(request, top_k), 200
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            metrics.requests.labels(status).inc()

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model is loaded."""
        return {"status": "ok"}

    @app.get("/model", dependencies=[Depends(admit)])
    async def describe_model() -> dict[str, Any]:
        """The model's task and classes, and the server's limits."""
        facts = {"task": model.task, "classes": model.classes}
        return facts | {"rejects_unknown": model.rejects_unknown, "limits": vars(limits)}

    @app.get("/metrics", dependencies=[Depends(admit)], response_class=Response)
    async def prometheus_metrics() -> Response:
        """Metrics in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def show_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app
