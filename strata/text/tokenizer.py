"""The byte-level BPE tokenizer that a GGUF describes."""

import array
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator

import tokenizers
from gguf import TokenType
from tokenizers import pre_tokenizers

from strata.errors import RequestError, SetupError
from strata.files.shards import ModelFiles

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# How each value of tokenizer.ggml.pre cuts text before merging.
_SPLITS = {
    "gpt-2": [_GPT2],
    "refact": [r"\p{N}", _GPT2],
    "starcoder": [r"\p{N}", _GPT2],
    "dbrx": [_words(r"\p{L}", r"\p{N}{1,3}")],
    "qwen2": [_words(r"\p{L}", r"\p{N}")],
    "qwen35": [_words(r"\p{L}\p{M}", r"\p{N}")],
}
_END_TEXTS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>")

# Byte-level BPE spells each byte as a printable character: itself if it is one, else one from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_SPELLINGS = {b: chr(b) for b in _PRINTABLE} | {
    b: chr(256 + i) for i, b in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTES = {spelling: bytes([b]) for b, spelling in BYTE_SPELLINGS.items()}

# Put inside a special token's text to keep it plain. A lone surrogate cannot occur in valid text.
_GUARD = "\ud800"
# Every splitting rule cuts between a word and the space after it, whatever else the text holds.
_WORD_END = r"(?<=\S) "
_PIECE_LENGTH = 2048


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("(" + ("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)") + ")")


def _guarded(found: re.Match[str]) -> str:
    return found[0][0] + _GUARD + found[0][1:]


def _mended(text: str) -> str:
    """Clients cut texts between the halves of a surrogate pair, and the user cannot edit that out of a history."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("The text holds half of a surrogate pair. Send valid Unicode.") from None
    return text


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        kind, pre = files.value("tokenizer.ggml.model", str), files.value("tokenizer.ggml.pre", str, "gpt-2")
        if kind != "gpt2" or pre not in _SPLITS:
            raise SetupError(
                f"{files.path} has the tokenizer {kind!r} with the splitting rule {pre!r}. "
                f"Use a model with a gpt2 tokenizer and one of {', '.join(_SPLITS)}."
            )
        self._texts = files.items("tokenizer.ggml.tokens", str)
        self._types = files.items("tokenizer.ggml.token_type", int)
        self.size = len(self._texts)
        if len(self._types) != self.size:
            raise files.unusable("its tokens and token types differ in number")
        merges = [merge.partition(" ")[::2] for merge in files.items("tokenizer.ggml.merges", str, [])]
        try:
            model = tokenizers.models.BPE(dict(zip(self._texts, range(self.size), strict=True)), merges)
        except Exception as error:  # tokenizers raises the base class
            raise files.unusable(f"its tokenizer is inconsistent ({error})") from None
        self._bpe = tokenizers.Tokenizer(model)
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in _SPLITS[pre]]
        self._bpe.pre_tokenizer = pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )

        def typed(kind: int) -> dict[str, int]:
            return {self._texts[id]: id for id, own in enumerate(self._types) if own == kind and self._texts[id]}

        control, user_defined = typed(TokenType.CONTROL.value), typed(TokenType.USER_DEFINED.value)
        self.special = control | user_defined
        self._beginnings = {text[:n] for text in self.special for n in range(1, len(text))}
        self._middles = tuple(text[1:-1] for text in control if len(text) > 2)  # a template may put a name in <>
        self._initials = {text[0] for text in self.special}
        self._control, self._user_defined, self._any_special = (
            _any_of(control),
            _any_of(user_defined),
            _any_of(self.special),
        )

        # A text may be cut after a word or before a special token, unless that could be inside another such token.
        cuts = [_WORD_END] * (not any(re.search(_WORD_END, text) for text in self.special))
        cuts += [self._any_special.pattern] * all(self._initials.isdisjoint(text[1:]) for text in self.special)
        self._cut = re.compile("|".join(cuts) or "(?!)")

        def named(role: str) -> int | None:
            id = files.metadata.get(f"tokenizer.ggml.{role}_token_id")
            return id if isinstance(id, int) and 0 <= id < self.size else None

        self.bos, self.eos = named("bos"), named("eos")
        ends = [self.eos, named("eot"), named("eom"), *map(control.get, _END_TEXTS)]
        self.end_tokens = frozenset(id for id in ends if id is not None)
        self.prefix = [self.bos] if self.bos is not None and files.metadata.get("tokenizer.ggml.add_bos_token") else []

    def guard(self, text: str) -> str:
        """Makes special tokens in `text` plain text to `encode`, and those that a template's words would complete."""
        text = _mended(text)
        text = _GUARD + text if text.startswith(self._middles) else text
        for initial in self._initials:
            if (at := text.rfind(initial)) >= 0:
                if text[at:].rstrip() in self._beginnings:
                    text = text[: at + 1] + _GUARD + text[at + 1 :]
                text = self._any_special.sub(_guarded, text)
        return text

    def encode_plain(self, text: str) -> list[int]:
        ids: list[int] = self._bpe.encode(checked_text(text.replace(_GUARD, ""))).ids
        return ids

    def encode(self, text: str, control: bool = True) -> list[int]:
        """Tags such as <think> always become their tokens, and control tokens do if `control`."""
        tokens: list[int] = []
        for n, part in enumerate((self._any_special if control else self._user_defined).split(text)):
            tokens += [self.special[part]] if n % 2 else self.encode_plain(part)
        return tokens

    def pieces(self, text: str) -> Iterator[str]:
        """Their tokens are those of the whole, and all but the last stay the same when more is added to it."""
        start = 0
        while cut := self._cut.search(text, start + _PIECE_LENGTH):
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    def is_special(self, token: int) -> bool:
        return self._types[token] != TokenType.NORMAL

    def is_silent(self, token: int) -> bool:
        """Whether a reply shows nothing for this token."""
        return self._types[token] in (TokenType.CONTROL, TokenType.UNUSED)

    def token_bytes(self, token: int) -> bytes:
        if self.is_special(token):
            return self._texts[token].encode()
        return b"".join([_BYTES.get(letter) or letter.encode() for letter in self._texts[token]])

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def checked(self, tokens: Iterable[int]) -> list[int]:
        tokens = list(tokens)
        for token in tokens:
            if not 0 <= token < self.size:
                raise RequestError(f"Token {token} is not in this model's vocabulary of {self.size}.")
        return tokens


class CachingEncoder:
    """Remembers the pieces that it encoded most recently, so that a follow-up costs only what is new in it."""

    _ENTRY_BYTES = 200  # of the dictionary, and the text's header

    def __init__(self, tokenizer: Tokenizer, capacity_bytes: int) -> None:
        self._tokenizer, self._free_bytes = tokenizer, capacity_bytes
        self._known: OrderedDict[str, array.array[int]] = OrderedDict()

    def encode(self, text: str) -> "array.array[int]":
        tokens, known = array.array("i"), self._known
        for piece in self._tokenizer.pieces(text):
            if piece not in known:
                known[piece] = array.array("i", self._tokenizer.encode(piece))
                self._free_bytes -= self._size_bytes(piece, known[piece])
            known.move_to_end(piece)
            tokens += known[piece]
        while self._free_bytes < 0:
            self._free_bytes += self._size_bytes(*known.popitem(last=False))
        return tokens

    def _size_bytes(self, piece: str, tokens: "array.array[int]") -> int:
        return len(piece) * (1 if piece.isascii() else 4) + sys.getsizeof(tokens) + self._ENTRY_BYTES
