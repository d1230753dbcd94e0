"""The byte-level BPE tokenizer that a GGUF describes.

Its special tokens are of two kinds. Control tokens, such as `<|im_end|>`, frame the turns and are never shown.
User-defined tokens, such as `<think>`, are tags that the model writes as part of its text.
"""

import re
from collections.abc import Iterable, Iterator

import tokenizers
from gguf import TokenType
from tokenizers import pre_tokenizers

from strata.errors import RequestError, SetupError
from strata.files.shards import ModelFiles

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4_words(*, letters: str, digits: str) -> str:
    """Returns GPT-4's splitting pattern, which later models vary only in their letters and their runs of digits."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_DEEPSEEK_RULES = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",  # Chinese characters and Japanese kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]

# For each value of tokenizer.ggml.pre, these patterns cut a text into words. Merges never cross a cut.
SPLITTING_RULES = {
    "gpt-2": [_GPT2_WORDS],
    "refact": [r"\p{N}", _GPT2_WORDS],
    "starcoder": [r"\p{N}", _GPT2_WORDS],
    "dbrx": [_gpt4_words(letters=r"\p{L}", digits=r"\p{N}{1,3}")],
    "qwen2": [_gpt4_words(letters=r"\p{L}", digits=r"\p{N}")],
    "qwen35": [_gpt4_words(letters=r"\p{L}\p{M}", digits=r"\p{N}")],
    "deepseek-v3": _DEEPSEEK_RULES,
    "joyai-llm": _DEEPSEEK_RULES,
}
# These control tokens end a reply even if the file's keys do not name them.
_END_TEXTS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>")

_BYTE_COUNT = 256
_PRINTABLE_BYTES = [byte for byte in range(_BYTE_COUNT) if chr(byte).isprintable() and chr(byte) != " "]
_UNPRINTABLE_BYTES = [byte for byte in range(_BYTE_COUNT) if byte not in _PRINTABLE_BYTES]
# Byte-level BPE spells each byte as a printable character: itself if it is one, and otherwise one from U+0100 on.
BYTE_SPELLINGS = {byte: chr(byte) for byte in _PRINTABLE_BYTES}
BYTE_SPELLINGS |= {byte: chr(_BYTE_COUNT + rank) for rank, byte in enumerate(_UNPRINTABLE_BYTES)}
_BYTES_BY_SPELLING = {spelling: bytes([byte]) for byte, spelling in BYTE_SPELLINGS.items()}

# Inside a special token's text, this keeps the text plain. It is a lone surrogate, which no valid text holds.
_GUARD = "\ud800"
# Every splitting rule cuts between a word and the space after it, whatever else the text holds.
_WORD_END = r"(?<=\S) "
_NEVER = "(?!)"


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern whose one group matches the longest of these texts."""
    choices = "|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True))
    return re.compile(f"({choices or _NEVER})")


def _initial_of_any(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the first character of these texts. It finds even those that overlap."""
    rests_by_initial: dict[str, list[str]] = {}
    for text in texts:
        rests_by_initial.setdefault(re.escape(text[0]), []).append(re.escape(text[1:]))
    choices = "|".join(f"{initial}(?={'|'.join(rests)})" for initial, rests in rests_by_initial.items())
    return re.compile(choices or _NEVER)


def _without_lone_surrogates(text: str) -> str:
    """Replaces halves of surrogate pairs. Clients cut texts there, and a user cannot edit that out of a history."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def checked_text(text: str) -> str:
    """Returns the text if it is valid Unicode, and raises RequestError otherwise."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("The text holds half of a surrogate pair. Send valid Unicode.") from None
    return text


def _splitting_patterns(files: ModelFiles) -> list[str]:
    kind = files.value("tokenizer.ggml.model", str)
    rule = files.value("tokenizer.ggml.pre", str, "gpt-2")
    if kind != "gpt2" or rule not in SPLITTING_RULES:
        raise SetupError(
            f"{files.path} has the tokenizer {kind!r} with the splitting rule {rule!r}. "
            f"Use a model with a gpt2 tokenizer and one of {', '.join(SPLITTING_RULES)}."
        )
    return SPLITTING_RULES[rule]


def _build_bpe(files: ModelFiles, spellings: list[str], patterns: list[str]) -> tokenizers.Tokenizer:
    """Returns the tokenizer of plain text, which knows nothing of special tokens."""
    halves = (merge.partition(" ") for merge in files.items("tokenizer.ggml.merges", str, []))
    merges = [(left, right) for left, _, right in halves]
    try:
        model = tokenizers.models.BPE({spelling: token for token, spelling in enumerate(spellings)}, merges)
    except Exception as error:  # The library raises the base class.
        raise files.unusable(f"its tokenizer is inconsistent ({error})") from None
    bpe = tokenizers.Tokenizer(model)
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return bpe


class Tokenizer:
    """Converts between texts and the tokens of one model. It never changes, so any task or thread may share it."""

    def __init__(self, files: ModelFiles) -> None:
        patterns = _splitting_patterns(files)
        self._spellings = files.items("tokenizer.ggml.tokens", str)
        self._types = files.items("tokenizer.ggml.token_type", int)
        self.size = len(self._spellings)
        if len(self._types) != self.size:
            raise files.unusable("its tokens and token types differ in number")
        self._bpe = _build_bpe(files, self._spellings, patterns)

        control = self._tokens_of_type(TokenType.CONTROL.value)
        user_defined = self._tokens_of_type(TokenType.USER_DEFINED.value)
        self.special = control | user_defined
        self._user_defined_pattern = _any_of(user_defined)
        self._special_pattern = _any_of(self.special)
        self._special_start_pattern = _initial_of_any(self.special)
        self._special_initials = {text[0] for text in self.special}
        self._special_beginnings = {text[:length] for text in self.special for length in range(1, len(text))}
        # A template may put a request's text between < and >, and so complete a control token.
        self._control_middles = tuple(middle for text in control if (middle := text[1:-1]))
        self._cut_pattern = self._safe_cuts()

        self.bos = self._token_for_role(files, "bos")
        self.eos = self._token_for_role(files, "eos")
        ends = [self._token_for_role(files, role) for role in ("eos", "eot", "eom")]
        ends += [control.get(text) for text in _END_TEXTS]
        self.end_tokens = frozenset(token for token in ends if token is not None)
        self.prefix: list[int] = []  # The tokens with which every prompt starts.
        if self.bos is not None and files.metadata.get("tokenizer.ggml.add_bos_token"):
            self.prefix.append(self.bos)

    def _tokens_of_type(self, wanted_type: int) -> dict[str, int]:
        tokens = [token for token, token_type in enumerate(self._types) if token_type == wanted_type]
        return {self._spellings[token]: token for token in tokens if self._spellings[token]}

    def _token_for_role(self, files: ModelFiles, role: str) -> int | None:
        token = files.metadata.get(f"tokenizer.ggml.{role}_token_id")
        return token if isinstance(token, int) and 0 <= token < self.size else None

    def _safe_cuts(self) -> re.Pattern[str]:
        """Returns a pattern of the places at which a text can be cut without changing its tokens.

        Those are after a word and before a special token, unless such a place could lie inside a special token.
        """
        cuts = []
        if not any(re.search(_WORD_END, text) for text in self.special):
            cuts.append(_WORD_END)
        inner_letters = {letter for text in self.special for letter in text[1:]}
        cuts.append(_any_of(text for text in self.special if text[0] not in inner_letters).pattern)
        return re.compile("|".join(cuts))

    def guard(self, text: str) -> str:
        """Marks a request's text so that `encode` finds no special token in it, nor one that spans either end of it."""
        text = _without_lone_surrogates(text)
        if text.startswith(self._control_middles):
            text = _GUARD + text
        initials = [initial for initial in self._special_initials if initial in text]
        for initial in initials:
            last = text.rindex(initial)
            if text[last:].rstrip() in self._special_beginnings:
                text = text[: last + 1] + _GUARD + text[last + 1 :]
        return self._special_start_pattern.sub(rf"\g<0>{_GUARD}", text) if initials else text

    def encode_plain(self, text: str) -> list[int]:
        """Returns a text's tokens, none of which is special."""
        tokens: list[int] = self._bpe.encode(checked_text(text.replace(_GUARD, ""))).ids
        return tokens

    def encode(self, text: str, *, control: bool = True) -> list[int]:
        """Returns a text's tokens. User-defined tokens are always recognised, and control tokens are with `control`."""
        pattern = self._special_pattern if control else self._user_defined_pattern
        parts = pattern.split(text)  # Plain texts and special tokens alternate, with a plain text at either end.
        tokens = self.encode_plain(parts[0])
        for special, plain in zip(parts[1::2], parts[2::2], strict=True):
            tokens.append(self.special[special])
            tokens += self.encode_plain(plain)
        return tokens

    def pieces(self, text: str, least_length: int) -> Iterator[str]:
        """Cuts a text into pieces whose tokens are those of the whole. If it grows, only its last piece changes."""
        start = 0
        while cut := self._cut_pattern.search(text, start + least_length):
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    def is_special(self, token: int) -> bool:
        return self._types[token] != TokenType.NORMAL

    def is_silent(self, token: int) -> bool:
        """Returns whether a reply shows nothing for this token."""
        return self._types[token] in (TokenType.CONTROL, TokenType.UNUSED)

    def token_bytes(self, token: int) -> bytes:
        """Returns the UTF-8 that a token stands for, which may be only part of a character."""
        spelling = self._spellings[token]
        if self.is_special(token):
            return spelling.encode()
        return b"".join([_BYTES_BY_SPELLING.get(letter) or letter.encode() for letter in spelling])

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def checked(self, tokens: Iterable[int]) -> list[int]:
        """Returns the tokens if all are in the vocabulary, and raises RequestError otherwise."""
        tokens = list(tokens)
        for token in tokens:
            if not 0 <= token < self.size:
                raise RequestError(f"Token {token} is not in this model's vocabulary of {self.size}.")
        return tokens
