"""Turns the content of a message into the text that the model reads.

Content is a string or a list of typed parts, in the spelling of any of the three chat APIs. No part is dropped. A part
with text gives its text, a picture gives its mark if the model sees (picture_parts.py), and any other part gives a
short note in brackets. Clients resend their whole history, so an error for an old part would block every later turn
too.
"""

import base64
import json
import re

from strata.errors import RequestError
from strata.text.messages import Json, field, objects, quoted
from strata.text.picture_parts import PICTURE_TYPES, RequestPictures

# The parts that hold a picture, a sound, a video or a file that is no text.
_MEDIA_TYPES = frozenset(
    {
        "audio",
        "computer_screenshot",
        "document",
        "encrypted_content",
        "file",
        "image",
        "image_url",
        "input_audio",
        "input_file",
        "input_image",
        "input_video",
        "input_video_reference",
        "video_url",
    }
)
# The fields that introduce a document or a search result, with the label that each gets in the prompt.
_HEADINGS = {"title": "Title", "source": "Source", "context": "Context", "filename": "File"}
# The fields of a part or item that only tie it to others, or steer a vendor's cache.
_BOOKKEEPING = frozenset({"type", "id", "call_id", "tool_use_id", "cache_control"})
# A data URL, a Fernet token as OpenAI's servers make them, or a run of base64 far longer than any word or hash.
_ENCODED = re.compile(r"data:[^,\s]*;base64,.*|gAAAAA[\w=-]+|[\w+/=-]{256,}", re.ASCII | re.DOTALL)
_LEFT_OUT = "(left out)"
_ONLY_DATA = "Strata fetches no URL and opens no path, so a picture must come as base64 data"


def text_of(content: object, pictures: RequestPictures | None = None, *, refuse_unreadable: bool = False) -> str:
    """Returns the texts of all parts, joined by newlines so that two parts never merge into one word or number.

    A picture's mark has no newline beside it, as in the models' own templates.

    With `refuse_unreadable`, a part that has no text raises RequestError instead of becoming a note.
    """
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    runs: list[list[str]] = [[]]  # of texts that newlines join. Each mark is a run of its own.
    for part in objects(content, "A content that is no text"):
        if pictures and part.get("type") in PICTURE_TYPES and (mark := pictures.mark(part)):
            runs += [[mark], []]
        else:
            runs[-1].append(_part_text(part, pictures, refuse_unreadable))
    return "".join(join_lines(*run) for run in runs)


def join_lines(*texts: str) -> str:
    """Joins the texts that are not empty with newlines."""
    return "\n".join(text for text in texts if text)


def note_for(item: Json) -> str:
    """Returns a note that shows the type and the readable fields of a part or item that Strata has no form for."""
    kind = str(item.get("type"))
    fields = readable_fields(item)
    if not fields:
        return f"[{kind}]"
    return f"[{kind}: {json.dumps(fields, ensure_ascii=False)}]"


def readable_fields(item: Json) -> Json:
    """Returns the fields of a part or item without its identifiers, and with ciphertext and media blanked out."""
    shown = {name: value for name, value in item.items() if name not in _BOOKKEEPING}
    return _readable_object(shown)


def _readable_object(fields: Json) -> Json:
    readable: Json = {}
    for name, value in fields.items():
        if value is None:
            continue
        is_opaque = name.startswith("encrypted_") or name == "signature"
        readable[name] = _LEFT_OUT if is_opaque else _readable(value)
    return readable


def _readable(value: object) -> object:
    if isinstance(value, dict):
        return _readable_object(value)
    if isinstance(value, list):
        return [_readable(element) for element in value]
    if isinstance(value, str) and _ENCODED.fullmatch(value):
        return _LEFT_OUT
    return value


def _part_text(part: Json, pictures: RequestPictures | None, refuse_unreadable: bool) -> str:
    kind = str(part.get("type"))
    # Chat Completions nests a file's fields, and Responses does not.
    fields = field(part, "file", dict, part) if kind == "file" else part
    body = _body_text(kind, fields, pictures, refuse_unreadable)
    if body is None:
        why = "this model reads only text"
        if pictures:
            why = _ONLY_DATA if kind in PICTURE_TYPES else "this model reads only text and pictures"
        if refuse_unreadable:
            raise RequestError(f"The newest message holds a part of type {quoted(kind)}. {why[0].upper()}{why[1:]}.")
        if kind not in _MEDIA_TYPES:
            return note_for(part)
        body = f"[{kind} left out: {why}]"
    headings = [f"{label}: {fields[name]}" for name, label in _HEADINGS.items() if isinstance(fields.get(name), str)]
    return join_lines(*headings, body)


def _body_text(kind: str, part: Json, pictures: RequestPictures | None, refuse_unreadable: bool) -> str | None:
    """Returns the text of a part without its headings, or None if it has no text."""
    match kind:
        case "refusal":
            text = part.get("refusal")
        case "search_result":
            text = text_of(part.get("content"), pictures, refuse_unreadable=refuse_unreadable)
        case "document":
            text = _document_text(field(part, "source", dict, {}), pictures, refuse_unreadable)
        case "file" | "input_file":
            text = _file_text(field(part, "file_data", str, ""))
        case "encrypted_content":
            # Codex labels a sub-agent's task so, and expects OpenAI's servers to have encrypted it. A task that this
            # model wrote is still plain text.
            payload = field(part, "encrypted_content", str, "")
            text = None if _ENCODED.fullmatch(payload) else payload
        case _:
            text = part.get("text")
    return text if isinstance(text, str) else None


def _document_text(source: Json, pictures: RequestPictures | None, refuse_unreadable: bool) -> str | None:
    if source.get("type") == "text":
        return field(source, "data", str)
    if source.get("type") == "content":
        return text_of(source.get("content"), pictures, refuse_unreadable=refuse_unreadable)
    return None


def _file_text(file_data: str) -> str | None:
    """Decodes a file that is given in base64 or as a data URL, if it is UTF-8 text."""
    encoded = file_data.rpartition(",")[2]
    try:
        text = base64.b64decode(encoded, validate=True).decode()
    except ValueError:
        return None
    if not text or "\0" in text or text.startswith("%PDF-"):
        return None
    return text
