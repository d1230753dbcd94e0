"""Chooses a model, or a draft layer or vision tower for it, among the files of a repo on the hub.

Each look at a header costs a request, so names narrow the choice first.
"""

import itertools
import re
from pathlib import Path, PurePosixPath

from strata.errors import SetupError
from strata.files.gguf_parser import CutShortError
from strata.files.hub_name import DRAFT_FOLDER, HubName
from strata.files.repo import RemoteFile, Repo
from strata.files.roles import Outline, Role, is_named_as_tower, read_outline, role_by_name, role_of, table_among
from strata.files.shards import draft_preference, first_shards, is_named_as_shard, model_name, shard_names

# A look at a remote header reads this much first, which settles most files, and then doubles what it has.
_FIRST_HEADER_READ_BYTES = 1 << 16
# A file with another name can be a draft layer if it has at most this share of the size of the repo's largest.
_MAX_DRAFT_SHARE = 1 / 8


class RepoContents:
    """The GGUF files of one repo, each named by the path of its first shard. It reads each header only once."""

    def __init__(self, repo: Repo) -> None:
        self.repo = repo
        self._names = first_shards(repo.files)
        self._outlines: dict[str, Outline] = {}

    def shards_of(self, name: str) -> dict[str, RemoteFile]:
        """Returns all shards of a file by their names. Raises SetupError if the repo lacks one.

        A table that several quants share gets the name of the last shard, which it is.
        """
        *others, last = shard_names(name)
        shards = {shard: self._shard(shard) for shard in others}
        table = None if last in self.repo.files else self._table_near(name, len(others) + 1)
        return shards | {last: self._shard(table or last)}

    def _table_near(self, name: str, shard_count: int) -> str | None:
        folder = PurePosixPath(name).parent
        single_files = [other for other in self._names if not is_named_as_shard(other)]
        near = [other for place in (folder, folder.parent) for other in single_files if _is_in(place, other)]
        return table_among(near, shard_count, self.outline_of)

    def outline_of(self, name: str) -> Outline:
        """Reads as much of the start of a file as its outline needs. Raises SetupError if it is no GGUF."""
        file = self._shard(name)
        start = b""
        while name not in self._outlines:
            end = min(max(2 * len(start), _FIRST_HEADER_READ_BYTES), file.size_bytes)
            start += b"".join(self.repo.read(file, len(start), end))
            try:
                self._outlines[name] = read_outline(PurePosixPath(name), start)
            except CutShortError:
                if end == file.size_bytes:
                    raise
        return self._outlines[name]

    def model(self, quant: str) -> str | None:
        """Returns the one model that `quant` names, or None if the repo has no model as GGUF.

        A name that ends in the quant is preferred to a name that has it in the middle.
        """

        def is_model(name: str) -> bool:
            return self._role_of(name) is Role.MODEL

        for matches in self._matches_of(quant):
            models = list(itertools.islice(filter(is_model, matches), 2))  # A second makes the choice unclear.
            if len(models) == 1:
                return models[0]
        if not any(map(is_model, self._names)):
            return None
        choices = [name for name in self._names if self._likely_role_of(name) is Role.MODEL]
        repo = self.repo.name
        raise SetupError(f"{repo} holds {', '.join(choices)}. Pick one by the end of its name, as {repo}:QUANT.")

    def draft_layer(self, model: Outline, quant: str = "") -> str | None:
        """Returns the best draft layer for `model` among those that `quant` names, or None if there is none."""
        most_bytes = _MAX_DRAFT_SHARE * max(map(self._size_bytes, self._names), default=0)
        for matches in self._matches_of(quant):
            for name in sorted(matches, key=draft_preference):
                is_named_so = role_by_name(name) is Role.DRAFT_LAYER or DRAFT_FOLDER in name.upper().split("/")
                is_worth_a_look = quant or is_named_so or self._size_bytes(name) <= most_bytes
                if is_worth_a_look and self._role_of(name) is Role.DRAFT_LAYER and self.outline_of(name).suits(model):
                    return name
        return None

    def tower(self) -> str | None:
        """Returns the repo's vision tower, if it has any: in 16 bits if it can, as the GPU multiplies it."""
        towers = sorted(filter(is_named_as_tower, self._names), key=lambda name: "F16" not in name.upper())
        return next((name for name in towers if self._role_of(name) is Role.OTHER), None)

    def _shard(self, name: str) -> RemoteFile:
        if name not in self.repo.files:
            raise SetupError(f"{self.repo.name} lacks the shard {name}. Name another quant or repo.")
        return self.repo.files[name]

    def _size_bytes(self, name: str) -> int:
        files = self.repo.files
        return sum(files[shard].size_bytes for shard in shard_names(name) if shard in files)

    def _role_of(self, name: str) -> Role:
        return role_of(shard_names(name), self.outline_of)

    def _likely_role_of(self, name: str) -> Role:
        return self._role_of(name) if name in self._outlines else role_by_name(name)

    def _matches_of(self, quant: str) -> list[list[str]]:
        """Returns the files whose names end in the quant, and then those that have it as a word anywhere."""
        if not quant:
            return [self._names]
        stems = {name: str(PurePosixPath(name).parent / model_name(Path(name))) for name in self._names}
        as_word = re.compile(rf"(^|[-./]){re.escape(quant)}($|[-./])", re.IGNORECASE)
        return [
            [name for name, stem in stems.items() if HubName(self.repo.name, quant).ends(stem)],
            [name for name, stem in stems.items() if as_word.search(stem)],
        ]


def _is_in(folder: PurePosixPath, name: str) -> bool:
    return PurePosixPath(name).parent == folder
