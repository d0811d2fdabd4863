"""`install --editable`: a checkout's Python runs as it is, and its libraries follow its kernels."""

import shutil
import subprocess

import pytest
from support import TOY, commit, git, kiln, write_files

from vllm_kiln.base.errors import InputError
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.serve.checkout import Checkout
from vllm_kiln.wheels.pack import list_files


@pytest.fixture
def place(tmp_path):
    """Places these files in a checkout that ignores only libraries."""
    commit(tmp_path / "checkout", {".gitignore": "*.so\n", "vllm/__init__.py": "tracked"})

    def run(files, profile="ampere"):
        shutil.rmtree(tmp_path / "made", ignore_errors=True)
        write_files(tmp_path / "made", files)
        return Checkout(tmp_path / "checkout").place(list_files(tmp_path / "made"), profile)

    return run


def test_git_shows_nothing_and_only_what_differs_is_written(place, tmp_path, warnings_offline):
    checkout = tmp_path / "checkout"
    files = {"vllm/_C.so": "1", "vllm/third party/[a]*.py": "", "vllm/old.py": "", "vllm/__init__.py": "ours"}
    assert place(files) == ["vllm/_C.so", "vllm/old.py", "vllm/third party/[a]*.py"]
    assert git(checkout, "status", "--porcelain") == ""
    del files["vllm/old.py"]
    with (checkout / "vllm/_C.so").open() as loaded:
        assert place(files | {"vllm/_C.so": "2"}) == ["vllm/_C.so"]
        assert (loaded.read(), (checkout / "vllm/_C.so").read_text()) == ("1", "2")
    assert (not (checkout / "vllm/old.py").exists(), warnings_offline) == (True, [])
    write_files(checkout, {"vllm/third party/a_new_file.py": ""})
    assert "a_new_file.py" in git(checkout, "status", "--porcelain", "-uall")


def test_what_the_user_built_edited_or_linked_is_never_lost(place, tmp_path, warnings_offline):
    checkout = tmp_path / "checkout"
    write_files(checkout, {"vllm/_C.so": "theirs", "vllm/_old.so": "stale"})
    write_files(tmp_path, {"attention/a.py": "their source"})
    (checkout / "vllm/cute").symlink_to(tmp_path / "attention")
    files = {"vllm/_C.so": "ours", "vllm/cute/a.py": "ours", "vllm/b.py": "ours"}
    place(files)
    write_files(checkout, {"vllm/b.py": "edited in place"})
    place(files)
    saved = {file.name: file.read_text() for file in checkout.glob(".git/vllm-kiln/saved-*/vllm/*.*")}
    assert saved == {"_C.so": "theirs", "_old.so": "stale", "b.py": "edited in place"}
    assert (tmp_path / "attention/a.py").read_text() == "their source"
    assert ([file.name for file in checkout.glob("vllm/*.so")], len(warnings_offline)) == (["_C.so"], 3)


def test_work_in_a_repository_inside_the_checkout_is_not_lost(place, tmp_path, warnings_offline):
    commit(tmp_path / "checkout/vllm/deep_gemm", {"README": ""})
    write_files(tmp_path / "checkout/vllm/deep_gemm", {"a.py": "their work"})
    place({"vllm/deep_gemm/a.py": "ours"})
    saved = tmp_path.glob("checkout/.git/vllm-kiln/saved-*/vllm/deep_gemm/a.py")
    assert ([file.read_text() for file in saved], len(warnings_offline)) == (["their work"], 1)


def test_a_folder_that_is_no_checkout_is_refused(tmp_path):
    with pytest.raises(InputError, match="is not a git checkout"):
        Checkout(tmp_path)


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["a.whl", "--line-info"], "--line-info is for compiling a checkout"), (["a.whl", "--editable", "."], "a wheel")],
)
def test_options_that_do_not_go_together_are_refused(tmp_path, words, cause):
    result = kiln("install", "--venv", tmp_path / "env", *words)
    assert (result.code, cause in result.err) == (2, True)


@pytest.mark.release
def test_a_python_edit_needs_no_command_and_a_kernel_edit_is_launched(x86_wheel, profiles, cache, toy, tmp_path):
    (toy / "PKG-INFO").unlink()
    commit(toy, {".gitignore": "__pycache__\n"})
    venv = tmp_path / "env"
    source = ["--editable", toy, "--vllm-version", "0.35.0", "--release-wheel", x86_wheel, "--cutlass", "bundled"]
    command = ["install", "--venv", venv, *source, "--line-info", "--no-kernels", "--json"]
    first = kiln(*command, "-p", profiles["ampere"])
    assert (first.code, git(toy, "status", "--porcelain")) == (0, ""), first.out + first.err
    library = read_library("_C", toy / "vllm/_C.abi3.so")
    with library.file.open("rb") as stream:
        assert any(
            b"layernorm.cu" in image.code(stream) and b".debug_line" in image.code(stream)
            for box in library.containers
            for image in box.images
        )

    write_files(toy, {"vllm/new.py": "print('new')\n"})
    assert subprocess.check_output([venv / "bin/python", "-c", "import vllm.new"], text=True, cwd=tmp_path) == "new\n"

    write_files(
        toy, {"csrc/layernorm.cu": (TOY / "csrc/layernorm.cu").read_text().replace("rms_norm_kernel", "edited")}
    )
    second = kiln(*command)
    assert (second.code, second.json["changed"]) == (0, ["vllm/_C.abi3.so"]), second.err
    assert [folder.name for folder in venv.glob("kiln/generations/*")] == ["1"]
    rehearsal = kiln("rehearse", venv, "-p", profiles["ampere"], "--eager", "-m", "sample:dense", "--json")
    assert any("edited" in kernel["name"] for kernel in rehearsal.json["models"]["sample:dense"]["kernels"])
    shutil.rmtree(venv)
