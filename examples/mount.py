"""Serves Strata's routes under /llm of another app, on asyncio.

Usage: python mount.py MODEL 127.0.0.1:8000
"""

import asyncio
import sys
from typing import Any, cast

import hypercorn.asyncio
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

import strata


async def main(model: str, address: str) -> None:
    async with strata.open_engine(model) as engine:
        app = Starlette(routes=[Route("/", PlainTextResponse("My own app")), Mount("/llm", strata.make_app(engine))])
        config = hypercorn.Config.from_mapping(bind=address)
        await hypercorn.asyncio.serve(cast(Any, app), config)  # the two libraries spell an app's type differently


asyncio.run(main(*sys.argv[1:]))
