"""POST /slots/N?action=save|restore, with the body and the reply of llama-server and the C++ Strata."""

import json
import time

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from strata.api.http.asgi import engine_of, json_response, while_connected
from strata.errors import RequestError
from strata.runtime.conversation_folder import check_slot_name

_MAX_BODY_BYTES = 4096
_WANTED_BODY = 'The body must be JSON such as {"filename": "chat.bin"}.'


async def _filename_in(request: Request) -> str:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise HTTPException(413, _WANTED_BODY)
    try:
        filename = json.loads(body)["filename"]
    except (ValueError, RecursionError, KeyError, TypeError):
        raise RequestError(_WANTED_BODY) from None
    return check_slot_name(filename)


async def _act_on_slot(request: Request) -> Response:
    engine = engine_of(request)
    if not engine.has_conversation_folder:
        raise HTTPException(
            501, "Slots are saved in the conversation folder. Start the server with --conversation-dir."
        )
    if request.path_params["slot"] not in map(str, range(engine.info.sequence_slots)):
        raise RequestError(f"The slot must be a number from 0 to {engine.info.sequence_slots - 1}.")
    slot = int(request.path_params["slot"])
    action = request.query_params.get("action")
    if action not in ("save", "restore"):
        raise RequestError("action must be save or restore.")
    filename = await _filename_in(request)

    began_at = time.perf_counter()
    if action == "save":
        file = await while_connected(request.receive, engine.save_slot, slot, filename)
        sizes = {"n_saved": file.tokens, "n_written": file.size_bytes}
    else:
        file = await while_connected(request.receive, engine.restore_slot, filename)
        sizes = {"n_restored": file.tokens, "n_read": file.size_bytes}
    timings = {f"{action}_ms": 1000 * (time.perf_counter() - began_at)}
    return json_response({"id_slot": slot, "filename": filename, **sizes, "timings": timings})


ROUTE = Route("/slots/{slot}", _act_on_slot, methods=["POST"])
