"""What may import what: the lint session's contracts, and what a command loads as it starts."""

import shutil
import subprocess
import sys
import sysconfig

from support import ROOT

WRONG = {
    "kernels/elf.py": "def late():\n    from vllm_kiln.native import survey\n",
    "sources/index.py": "from vllm_kiln.toolchain import pypi\n",
    "pipeline/request.py": "from vllm_kiln.pipeline.compile import costs\n",
}


def test_an_import_upward_sideways_or_of_a_later_stage_is_refused(tmp_path):
    package = shutil.copytree(ROOT / "src/vllm_kiln", tmp_path / "vllm_kiln")
    for name, text in WRONG.items():
        with (package / name).open("a") as module:
            module.write(text)
    # Without `site`, so that the copy is found and not the installed package.
    linter = [sys.executable, "-S", "-c", "from importlinter.cli import lint_imports_command; lint_imports_command()"]
    env = {"PYTHONPATH": f"{tmp_path}:{sysconfig.get_path('purelib')}", "COLUMNS": "200"}
    options = ["--no-cache", "--config", ROOT / "pyproject.toml"]
    done = subprocess.run([*linter, *options], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    for refused in (
        "vllm_kiln.kernels.elf -> vllm_kiln.native.survey",
        "vllm_kiln.sources.index -> vllm_kiln.toolchain.pypi",
        "vllm_kiln.pipeline.request -> vllm_kiln.pipeline.compile.costs",
    ):
        assert refused in done.stdout, done.stdout + done.stderr


def test_no_command_waits_for_the_http_client_to_import():
    code = "import sys; from vllm_kiln.cli.main import make_application; make_application(); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "vllm_kiln.sources.index" in modules
    assert modules.isdisjoint({"requests", "pypi_simple"})
