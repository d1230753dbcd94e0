"""llama-server's routes /tokenize and /detokenize. The worker answers them by itself, with the reply's JSON text."""

import json
from typing import Any

from strata.errors import RequestError
from strata.text.messages import Json, field
from strata.text.preparer import Preparer


def token_ids(values: list[Any], name: str) -> list[int]:
    """Returns `values` if they are all whole numbers. Otherwise it raises a RequestError that calls them `name`."""
    if not all(type(value) is int for value in values):
        raise RequestError(f"{name} must be a list of token ids.")
    return values


def _piece(data: bytes) -> str | list[int]:
    """Returns a token's text, or its bytes if they are only part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def tokenize(preparer: Preparer, body: Json) -> str:
    """Answers with the token ids of `content`, and under `with_pieces` also with the text of each."""
    tokens = preparer.tokenize(
        field(body, "content", str, ""),
        add_special=field(body, "add_special", bool, False),
        parse_special=field(body, "parse_special", bool, True),
    )
    if not field(body, "with_pieces", bool, False):
        return json.dumps({"tokens": list(tokens)})
    pieces = [{"id": token, "piece": _piece(preparer.tokenizer.token_bytes(token))} for token in tokens]
    return json.dumps({"tokens": pieces})


def detokenize(preparer: Preparer, body: Json) -> str:
    """Answers with the text of `tokens`."""
    tokens = preparer.tokenizer.checked(token_ids(field(body, "tokens", list, []), "tokens"))
    return json.dumps({"content": preparer.tokenizer.decode(tokens)})
