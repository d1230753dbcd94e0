"""A tensor's bytes come from the very file that its header came from, or not at all."""

import os
import pickle

import pytest

from strata import SetupError
from strata.files.gguf_header import read_floats
from strata.files.shards import open_model
from support import tiny_models
from support.processes import linux_only

NORM = "output_norm.weight"


def write_model(path, norm_value):
    def with_norm(tensors):
        return tensors | {NORM: tensors[NORM] * 0 + norm_value}

    return tiny_models.write(path, "granitemoe", change=with_norm)[0]


@linux_only("symbolic links need a privilege on Windows")
def test_a_repointed_link_does_not_change_what_is_read(tmp_path):
    first = write_model(tmp_path / "first.gguf", norm_value=1)
    link = tmp_path / "link.gguf"
    link.symlink_to(first)
    files = pickle.loads(pickle.dumps(open_model(link)))
    link.unlink()
    link.symlink_to(write_model(tmp_path / "second.gguf", norm_value=2))

    tensor = files.tensors[NORM]
    assert set(read_floats(tensor)) == {1}
    assert files.path == tensor.path == link
    assert {tensor.file.path for tensor in files.tensors.values()} == {first}


@pytest.mark.parametrize(
    "change",
    [
        lambda path: write_model(path, norm_value=2),
        lambda path: write_model(path.with_name("new.gguf"), norm_value=2).replace(path),
        lambda path: os.truncate(path, 100),
        os.unlink,
    ],
    ids=["overwritten", "replaced", "truncated", "deleted"],
)
def test_a_changed_file_is_not_read(tmp_path, change):
    path = write_model(tmp_path / "m.gguf", norm_value=1)
    os.utime(path, ns=(0, 0))  # a change within one tick of the file system's clock would keep the time
    tensor = open_model(path).tensors[NORM]
    change(path)
    with pytest.raises(SetupError, match=r"m\.gguf (has changed|cannot be opened again)"):
        read_floats(tensor)
