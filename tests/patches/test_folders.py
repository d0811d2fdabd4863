"""Each folder in patches/ is sound."""

import re
import shutil

import pytest
from support import ROOT

from vllm_kiln.base.errors import BuildError
from vllm_kiln.sources.patches import list_touched_paths, require_diff
from vllm_kiln.sources.shipped import read_shipped_patch, read_shipped_patches

FOLDERS = sorted(path for path in (ROOT / "patches").iterdir() if path.is_dir())
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def list_files(folder):
    return [file for file in folder.rglob("[!.]*") if file.is_file() and "__pycache__" not in file.parts]


def test_every_folder_is_a_patch_with_an_order_and_files_of_its_own():
    patches = read_shipped_patches()
    assert sorted(patches) == [folder.name for folder in FOLDERS]
    assert len({patch.stated.order for patch in patches.values()}) == len(patches)
    added = [name for patch in patches.values() for name in patch.files]
    assert len(set(added)) == len(added)


@each_folder
def test_no_file_of_a_folder_goes_unread(folder):
    patch = read_shipped_patch(folder)
    assert len(list_files(folder)) == 1 + len(patch.files) + bool(patch.diff) > 1


@each_folder
def test_a_rule_reports_its_changes_under_its_patchs_name(folder):
    assert set(read_shipped_patch(folder).effects) <= {folder.name}


@pytest.mark.parametrize("name", [name for name, patch in read_shipped_patches().items() if patch.diff])
def test_a_diff_only_changes_upstreams_own_files(name):
    patches = read_shipped_patches()
    require_diff(diff := patches[name].diff)
    assert not re.search(rb"(?m)^(--- /dev/null|\+\+\+ /dev/null|new file|deleted file|rename |copy )", diff.content)
    assert list_touched_paths(diff).isdisjoint(file for patch in patches.values() for file in patch.files)
    # git silently drops the lines beyond a hunk's count.
    hunks = re.findall(rb"(?m)^@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@.*\n((?:(?!--- )[-+ ].*\n)*)", diff.content)
    assert hunks
    for old, new, body in hunks:
        counts = [len(re.findall(rb"(?m)^[ %b]" % sign, body)) for sign in (b"-", b"+")]
        assert counts == [int(old or 1), int(new or 1)]


def test_a_line_added_to_a_rule_arrives_whole_and_changes_the_patchs_checksum(tmp_path):
    folder = shutil.copytree(ROOT / "patches/exact-arch", tmp_path / "exact-arch")
    text = "# One more line.\n" + (folder / "rules.cmake").read_text() + "# And the last.\n"
    (folder / "rules.cmake").write_text(text)
    edited = read_shipped_patch(folder)
    shipped = read_shipped_patches()["exact-arch"]
    assert [edited.apply(tmp_path / "source", "0.36.0") for _ in range(2)] == ["applied", "already present"]
    assert [file.read_text() for file in list_files(tmp_path / "source")] == [text]
    assert edited.sha256 != shipped.sha256
    with pytest.raises(BuildError, match="the source has another file of that name"):
        shipped.apply(tmp_path / "source", "0.36.0")


@each_folder
def test_a_checkout_with_crlf_gives_the_same_patch(folder, tmp_path):
    for file in list_files(copy := shutil.copytree(folder, tmp_path / folder.name)):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode())
    assert read_shipped_patch(copy) == read_shipped_patch(folder)
