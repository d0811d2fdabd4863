"""A user's patch is applied where it belongs, or refused with its cause. Each is written by git itself."""

import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TOY, commit, git, write_files

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.sources.hunks import read_hunks
from vllm_kiln.sources.patches import read_patch, require_diff
from vllm_kiln.sources.patching import apply_patch, patch_source
from vllm_kiln.sources.vllm import open_source

MODULE = "vllm/quant.py"
ALIGNED = "        aligned=True,\n"


def function(name, extra=""):
    return f"def {name}():\n    return quantise(\n        x,\n        size=1,\n        major=2,\n{extra}" + (
        "        dtype=3,\n        exact=4,\n    )\n\n\n"
    )


# The change to the second function stands in the first already.
BEFORE = function("first", ALIGNED) + function("second") + "END = 1\n"
AFTER = function("first", ALIGNED) + function("second", ALIGNED) + "END = 1\n"


@pytest.fixture
def diff(toy, tmp_path):
    """Gives git's diff from the toy to the toy with these files."""
    write_files(toy, {MODULE: BEFORE, "vllm/layers/__init__.py": ""})
    commit(checkout := shutil.copytree(toy, tmp_path / "checkout"))

    def write(files, *options):
        write_files(checkout, files)
        git(checkout, "add", ".")
        git(checkout, "diff", "--cached", f"--output={tmp_path / 'fix.patch'}", *options)
        return tmp_path / "fix.patch"

    return write


def edits(toy, path):
    """What the patch changes, which must be the same before the work folder is made and in it."""
    require_diff(patch := read_patch(path))
    source, [placed] = patch_source(open_source(toy, None), [patch])
    assert apply_patch(placed, toy, "0.35.0") == ("applied" if source.edits else "already present")
    assert {name: (toy / name).read_bytes() for name in source.edits} == source.edits
    return {name: content.decode() for name, content in source.edits.items()}


@pytest.mark.parametrize("shift", ["", "import os\n" * 3], ids=["in place", "further down"])
def test_a_change_whose_result_stands_elsewhere_too_is_applied_once(toy, diff, shift):
    path = diff({MODULE: AFTER})
    (toy / MODULE).write_text(shift + BEFORE)
    assert [edits(toy, path), edits(toy, path)] == [{MODULE: shift + AFTER}, {}]


def test_a_change_that_is_present_is_not_made_again_to_a_twin(toy, diff):
    path = diff({MODULE: AFTER})
    (toy / MODULE).write_text(AFTER + function("third"))
    assert edits(toy, path) == {}


def test_a_change_that_has_drifted_nearer_to_its_twin_is_never_skipped(toy, diff):
    path = diff({MODULE: AFTER})
    path.write_text(path.read_text().replace("@@ def second():", "@@"))
    (toy / MODULE).write_text("import os\n" * 9 + BEFORE)
    with pytest.raises(InputError, match="may or may not be present already"):
        edits(toy, path)


def test_a_twin_does_not_stand_for_a_place_that_has_changed(toy, diff):
    path = diff({MODULE: AFTER})
    (toy / MODULE).write_text(function("first", ALIGNED) + "def second():\n    pass\n")
    with pytest.raises(BuildError, match="'fix' does not fit"):
        edits(toy, path)


@pytest.mark.parametrize("text", [AFTER, BEFORE.replace(ALIGNED, "")], ids=["added", "removed"])
def test_a_hunk_with_no_context_is_refused(toy, diff, text):
    with pytest.raises(InputError, match="'fix' has a hunk with no context"):
        edits(toy, diff({MODULE: text}, "-U0"))


def test_a_whole_file_needs_no_context(toy, diff):
    files = {"vllm/tuning.json": "[]\n", "vllm/new.py": "A = 1\n", "vllm/layers/__init__.py": "B = 2\n"}
    path = diff(files, "-U0")
    assert [edits(toy, path), edits(toy, path)] == [files, {}]


@pytest.mark.parametrize("added", ["+MORE = 3\n", "\n+MORE = 3\n", "-END = 1\n"])
def test_a_line_that_the_last_hunk_does_not_count_is_refused(toy, diff, added):
    path = diff({MODULE: BEFORE + "NEXT = 2\n"})
    path.write_text(path.read_text() + added)
    with pytest.raises(InputError, match="more lines than its header counts"):
        edits(toy, path)


def test_a_series_of_mails_is_no_stray_line(toy, diff, tmp_path):
    commit(tmp_path / "checkout", {MODULE: AFTER, "vllm/one.py": "A = 1\n"})
    commit(tmp_path / "checkout", {MODULE: AFTER + "NEXT = 2", "vllm/one.py": "A = 2\n"})
    (tmp_path / "fix.patch").write_text(git(tmp_path / "checkout", "format-patch", "--stdout", "-2") + "\n")
    assert edits(toy, tmp_path / "fix.patch") == {MODULE: AFTER + "NEXT = 2", "vllm/one.py": "A = 2\n"}


SITE = "usr/local/lib/python3.12/dist-packages"


@pytest.mark.parametrize(
    "options", [["--relative=vllm"], ["--no-prefix"], [f"--src-prefix=a/{SITE}/", f"--dst-prefix=b/{SITE}/"]]
)
@pytest.mark.parametrize("files", [{MODULE: AFTER, "vllm/new.py": "A = 1\n"}, {"vllm/layers/new.py": "A = 1\n"}])
def test_a_diff_of_an_installed_vllm_is_applied_below_the_package(toy, diff, options, files):
    assert edits(toy, diff(files, *options)) == files


@pytest.mark.parametrize(
    ("name", "option"),
    [("vllm/new.py", "--relative=vllm"), ("vllm/data/a.json", "--relative=vllm"), ("csrc/n.cu", "--no-prefix")],
)
def test_a_lone_file_beside_the_package_is_refused(toy, diff, name, option):
    with pytest.raises(InputError, match=f"outside the package, such as {name.partition('/')[2]}"):
        edits(toy, diff({name: "1\n"}, option))


def test_a_plain_diff_of_two_folders_may_name_bytecode_and_no_module_that_it_lacks(toy, diff):
    path = diff({MODULE: AFTER})
    text = path.read_text() + "Binary files a/vllm/__pycache__/q.pyc and b/vllm/__pycache__/q.pyc differ\n"
    path.write_text(text + "Only in b/vllm: new.py\n")
    with pytest.raises(InputError, match=r"names new\.py as added or deleted"):
        edits(toy, path)
    path.write_text(text)
    assert edits(toy, path) == {MODULE: AFTER}


def test_a_binary_file_needs_its_data(toy, diff):
    with pytest.raises(InputError, match=r"binary file.*vllm/table\.bin") as raised:
        edits(toy, diff({"vllm/table.bin": "\0\1"}))
    assert "git diff --binary" in raised.value.remedy
    assert edits(toy, diff({}, "--binary")) == {"vllm/table.bin": "\0\1"}


def test_a_patch_cannot_bring_a_file_of_this_machine_into_the_wheel(toy, diff, tmp_path):
    (tmp_path / "checkout/vllm/key").symlink_to(TOY / "PKG-INFO")
    with pytest.raises(InputError, match="makes vllm/key a link"):
        edits(toy, diff({}))


LINES = st.lists(st.sampled_from(["a", "", "-- b", "++ c", "@@ -1 +1 @@", " d"]), max_size=12)


@settings(max_examples=40)
@given(LINES, LINES)
def test_every_hunk_that_git_writes_is_read_whole(tmp_path_factory, before, after):
    folder = tmp_path_factory.mktemp("hunks")
    write_files(folder, {"old": "\n".join(before), "new": "\n".join(after)})
    command = ["git", "diff", "--no-index", "-U20", "old", "new"]
    text = subprocess.run(command, cwd=folder, capture_output=True).stdout
    sides = [tuple((folder / name).read_bytes().splitlines()) for name in ("old", "new")]
    assert [(hunk.before, hunk.after, hunk.overflows) for hunk in read_hunks(text)] == (
        [(*sides, False)] if text else []
    )
