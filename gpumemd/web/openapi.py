"""The OpenAPI document, whose schemas are made only when somebody asks for it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from gpumemd import __version__


class LeanRouter(APIRouter):
    """For routes that encode their answers themselves, so that only the document needs their models.

    FastAPI would build a validator for each at the start, which takes 3 MiB and 150 ms.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._with_models: list[Callable[[APIRouter], None]] = []

    def add_api_route(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        self._with_models.append(partial(APIRouter.add_api_route, path=path, endpoint=endpoint, **options))
        options["response_model"] = None
        super().add_api_route(path, endpoint, **options)

    def document(self, request_bodies: Iterable[type[BaseModel]]) -> dict[str, Any]:
        """FastAPI does not know of the request bodies, which the routes parse themselves."""
        twin = FastAPI(title="gpumemd", version=__version__, responses=self.responses)
        twin.router.prefix = self.prefix
        for add_route in self._with_models:
            add_route(twin.router)
        document = twin.openapi()
        _, bodies = models_json_schema(
            [(model, "validation") for model in request_bodies], ref_template="#/components/schemas/{model}"
        )
        document["components"]["schemas"].update(bodies["$defs"])
        return document
