"""Our own patches, each a folder."""

import pytest
from support import write_files

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.sources.shipped import choose_patches, read_shipped_patch, read_shipped_patches

STATED = 'summary = "Tidy."\nreason = "To test."\norder = 7\nreleases = ">=0.20"\n'
RULES = 'kiln_changed(tidy "a source")\n'
DIFF = "--- a/csrc/a.h\n+++ b/csrc/a.h\n@@ -1 +1 @@\n-old\n+new\n"


@pytest.fixture
def read(tmp_path):
    """Gives the patch `tidy` after writing these files into its folder."""

    def write_and_read(files):
        write_files(tmp_path / "tidy", files)
        return read_shipped_patch(tmp_path / "tidy")

    write_files(tmp_path / "tidy", {"patch.toml": STATED, "rules.cmake": RULES})
    return write_and_read


def list_names(vllm, **options):
    return [patch.name for patch in choose_patches(vllm, **options)]


def test_each_patch_is_applied_present_or_an_error_that_names_it(toy):
    patches = choose_patches("0.35.0")
    assert {patch.apply(toy, "0.35.0") for patch in patches} == {"applied"}
    assert {patch.apply(toy, "0.35.0") for patch in patches} == {"already present"}
    (toy / "setup.py").write_text("import setuptools\n")
    with pytest.raises(BuildError, match=r"'setup-stages' does not fit vLLM 0\.99\.0"):
        read_shipped_patches()["setup-stages"].apply(toy, "0.99.0")


def test_a_patch_that_changes_dispatch_is_opt_in():
    assert "thor-cutlass-moe" not in list_names("0.35.0")
    assert "thor-cutlass-moe" in list_names("0.35.0", added=["thor-cutlass-moe"])
    with pytest.raises(InputError, match=r"is for vLLM >=0\.35"):
        list_names("0.22.0", added=["thor-cutlass-moe"])
    with pytest.raises(InputError) as raised:
        list_names("0.35.0", skipped=["marlin"])
    assert "Did you mean 'marlin-native'?" in raised.value.remedy


def test_patches_come_in_their_stated_order_and_for_their_releases():
    orders = [patch.stated.order for patch in read_shipped_patches().values()]
    assert orders == sorted(set(orders))
    assert ["machete-entry-arch" in list_names(vllm) for vllm in ("0.22.0", "0.35.0")] == [True, False]
    assert "marlin-native" not in list_names("0.35.0", skipped=["marlin-native"])


def test_a_folder_brings_its_rules_its_files_and_its_diff(read, tmp_path):
    patch = read({"files/csrc/added.h": "int added;\n", "files/csrc/added.h~": "", "upstream.diff": DIFF})
    write_files(tree := tmp_path / "tree", {"csrc/a.h": "old\n"})
    assert patch.apply(tree, "0.35.0") == "applied"
    assert {file.relative_to(tree).as_posix(): file.read_text() for file in tree.rglob("*.*")} == {
        "cmake/kiln/007-tidy.cmake": RULES,
        "csrc/added.h": "int added;\n",
        "csrc/a.h": "new\n",
    }
    assert (patch.effects, patch.find_edited_inputs()) == (["tidy"], {"csrc/a.h"})


def test_a_file_of_any_kind_is_added(read):
    names = {"cmake/CMakeLists.txt", "csrc/a.c", "csrc/b.cc", "vllm/tuning.json", "tools/run"}
    assert read({f"files/{name}": "" for name in names}).files.keys() >= names


def test_a_file_of_the_source_is_never_overwritten(read, tmp_path):
    write_files(tree := tmp_path / "tree", {"csrc/added.h": "theirs\n"})
    with pytest.raises(BuildError, match=r"'tidy' adds csrc/added\.h, and the source has another") as raised:
        read({"files/csrc/added.h": "ours\n"}).apply(tree, "0.35.0")
    assert "--skip-patch tidy" in raised.value.remedy
    assert (tree / "csrc/added.h").read_text() == "theirs\n"


@pytest.mark.parametrize(
    ("files", "is_changed"),
    [
        ({"patch.toml": STATED.replace("To test", "For a test")}, False),
        ({"rules.cmake": RULES.replace("\n", "\r\n")}, False),
        ({"patch.toml": STATED.replace("7", "8")}, True),
        ({"rules.cmake": RULES * 2}, True),
        ({"upstream.diff": DIFF}, True),
    ],
)
def test_the_hash_is_of_what_reaches_the_source(read, files, is_changed):
    assert (read({}).sha256 != read(files).sha256) == is_changed


def test_a_key_that_is_not_known_is_refused(read):
    with pytest.raises(InputError, match=r"(?s)patch\.toml.*optin"):
        read({"patch.toml": STATED + "optin = true\n"})


def test_a_line_that_a_diff_does_not_count_is_refused(read, tmp_path):
    write_files(tree := tmp_path / "tree", {"csrc/a.h": "old\n"})
    with pytest.raises(InputError, match="more lines than its header counts"):
        read({"upstream.diff": DIFF + "+more\n"}).apply(tree, "0.35.0")
