"""Ways to run the product, and to make real libraries and wheels for it to read."""

import atexit
import difflib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vllm_kiln.base.process import make_environment
from vllm_kiln.base.progress import Reporter
from vllm_kiln.sources.urls import VLLM_REPOSITORY
from vllm_kiln.wheels.pack import write_wheel

ROOT = Path(__file__).parent.parent
TOY = ROOT / "tests/toy"
KILN = [sys.executable, "-m", "vllm_kiln"]
PATIENCE_SECONDS = 600
# The command starts many times, and takes twice as long to start without bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
AT_START = dict(os.environ)
CUTLASS_FILES = {
    "include/cutlass/cutlass.h": "#define CUTLASS_TILE 4\n",
    "tools/util/include/cutlass/util/packed_stride.hpp": "#pragma once\n",
}


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def errors(self, id_=None):
        found = [finding for finding in self.json["findings"] if finding["severity"] == "error"]
        return [finding for finding in found if id_ in (None, finding["id"])]

    def statuses(self):
        return {name: family["status"] for name, family in self.json["families"].items()}


class Warnings(Reporter):
    def __init__(self):
        self.said = []

    def warn(self, text):
        self.said.append(text)


@cache
def start_fork_server():
    folder = Path(tempfile.mkdtemp())
    quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
    server = subprocess.Popen([sys.executable, ROOT / "tests/fork_server.py", folder / "socket"], env=AT_START, **quiet)
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.kill)
    wait_for(lambda: (folder / "socket").exists() or server.poll() is not None)
    return folder


def run_forked(arguments, env, cwd):
    folder = start_fork_server()
    with (
        tempfile.NamedTemporaryFile("r", dir=folder) as out,
        tempfile.NamedTemporaryFile("r", dir=folder) as err,
        socket.socket(socket.AF_UNIX) as connection,
    ):
        connection.connect(str(folder / "socket"))
        request = {"arguments": arguments, "env": env, "cwd": str(Path(cwd or ".").absolute())}
        connection.sendall(json.dumps(request | {"out": out.name, "err": err.name}, default=str).encode() + b"\n")
        return Result(int(connection.recv(16)), out.read(), err.read())


def kiln(*arguments, env=None, cwd=None):
    """Run the command as a user would. No outcome may be a traceback."""
    words = list(map(str, arguments))
    variables = os.environ | (env or {})
    # Python reads these as it starts, so a fork would not see them change.
    if any(re.match("PYTHON|LANG|LC_", name) for name, _ in variables.items() ^ AT_START.items()):
        done = subprocess.run([*KILN, *words], capture_output=True, text=True, env=variables, cwd=cwd)
        result = Result(done.returncode, done.stdout, done.stderr)
    else:
        result = run_forked(words, variables, cwd)
    assert "Traceback" not in result.err and "This is a bug in vllm-kiln" not in result.err, result.err
    return result


def wait_for(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.run(
        ["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True
    ).stdout.strip()


def name_upstream(repository):
    """The variables with which git takes this repository for vLLM's own."""
    key = f"url.{repository.as_uri()}.insteadOf"
    return {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": key, "GIT_CONFIG_VALUE_0": VLLM_REPOSITORY}


def write_files(folder, files):
    """Each value is text, or a file to copy."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copy(content, folder / name)
        else:
            (folder / name).write_text(content)


def commit(folder, files=None):
    """Commit all that is in the folder, with these files, in a repository that is made if there is none."""
    write_files(folder, files or {})
    for command in (["init"], ["add", "."], ["commit", "-m", "Change"]):
        git(folder, *command)
    return git(folder, "rev-parse", "HEAD")


def appending(folder, tree, name, text):
    """A patch file that adds a line to one file of the tree."""
    old = (tree / name).read_text().splitlines(keepends=True)
    diff = difflib.unified_diff(old, [*old, text + "\n"], f"a/{name}", f"b/{name}")
    (path := folder / f"{Path(name).stem}.patch").write_text("".join(diff))
    return path


def small_profile(folder, name, families):
    """A shipped profile that asks only for these families."""
    text = (ROOT / f"profiles/{name}.toml").read_text()
    path = folder / f"{name}.toml"
    path.write_text(re.sub(r"families = \[.*?\]", f"families = {json.dumps(families)}", text, flags=re.DOTALL))
    return path


def make_wheel(folder, cpu, files, version="0.35.0"):
    tree = folder / "tree"
    tag = f"cp38-abi3-manylinux_2_28_{cpu}"
    info = f"vllm-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\nRequires-Dist: torch==2.14.0\n\nAbout.\n"
    wheel_info = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n"
    write_files(tree, {"vllm/__init__.py": "", **files, f"{info}/METADATA": metadata, f"{info}/WHEEL": wheel_info})
    write_wheel(tree, wheel := folder / f"vllm-{version}-{tag}.whl")
    shutil.rmtree(tree)
    return wheel


@dataclass
class Compiler:
    toolchain: object
    folder: Path

    def run(self, *command):
        env = make_environment() | self.toolchain.environment()
        done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def unit(self, source, codes, *flags):
        """An object. `source` is a file of the toy or CUDA text; `codes` is like "sm_80 compute_80"."""
        output = self.folder / f"{abs(hash((source, codes, flags)))}.o"
        if not output.exists():
            path = TOY / source if source.endswith((".cu", ".cpp")) else output.with_suffix(".cu")
            if not path.exists():
                path.write_text(source)
            gencode = [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes.split()]
            includes = [f"-I{path}" for path in (TOY / "csrc", self.folder)]
            options = ["-std=c++14", "-Xcompiler=-fPIC", *includes, *gencode, *flags]
            self.run(self.toolchain.nvcc, *options, "-c", path, "-o", output)
        return output

    def library(self, path, *objects_and_flags):
        path.parent.mkdir(parents=True, exist_ok=True)
        folders = [f"-L{folder}" for folder in self.toolchain.list_library_folders()[:2]]
        link = ["-shared", "-Wl,--as-needed", *objects_and_flags, self.toolchain.compat_object, *folders]
        self.run(self.toolchain.gnu("g++"), *link, "-ltorch", "-ltorch_cpu", "-lcudart", "-o", path)
        return path


def official_wheel(compiler, folder):
    """The toy as upstream would ship it: many archs, with Marlin and FA2 left to the PTX compiler."""
    everywhere = "sm_80 sm_110 sm_120"
    unit = compiler.unit
    main = [
        unit("csrc/bindings.cpp", ""),
        unit("csrc/layernorm.cu", everywhere),
        unit("csrc/quantization/marlin/marlin.cu", "sm_80 compute_80"),
        unit("csrc/quantization/cutlass/scaled_mm_sm100.cu", "sm_100f sm_110f"),
        unit("csrc/quantization/cutlass/scaled_mm_c2x.cu", "sm_80 compute_89"),
    ]
    attention = "externals/flash_attention.cu"
    libraries = {
        "vllm/_C.abi3.so": main,
        "vllm/_moe_C.abi3.so": [unit("csrc/moe/topk.cu", everywhere)],
        "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so": [unit(attention, "sm_80 compute_80")],
        "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so": [unit(attention, "sm_90a", "-DHOPPER")],
    }
    files = {name: compiler.library(folder / "libraries" / name, *objects) for name, objects in libraries.items()}
    compiler.run(compiler.toolchain.gnu("g++"), unit("int main() {}", "", "-x", "c++"), "-o", folder / "vllm-rs")
    files |= {
        "vllm/vllm-rs": folder / "vllm-rs",
        **{f"vllm/{module.name}": module for module in sorted(TOY.glob("vllm/*.py"))},
        "vllm/_version.py": "__version__ = version = '0.35.0'\n",
        "vllm/tuning.json": TOY / "vllm/tuning.json",
        "vllm/third_party/triton_kernels/__init__.py": "",
        **{f"vllm/third_party/fmha/cutlass/{name}": text for name, text in CUTLASS_FILES.items()},
    }
    return make_wheel(folder, compiler.toolchain.pins.target_cpu, files)


def dumped_images(cuobjdump, library):
    """Image counts by kind and arch, as NVIDIA's own tool sees them."""
    text = subprocess.run([cuobjdump, library], capture_output=True, text=True, check=True).stdout
    found = re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = (\w+)", text)
    kinds = {"cubin": "elf", "ptx": "ptx"}
    return {name: dict(Counter(arch for kind, arch in found if kind == word)) for name, word in kinds.items()}


def write_header(file, types):
    """Write a safetensors file whose tensors have these names and types."""
    tensors = {name: {"dtype": dtype, "shape": [1024]} for name, dtype in types.items()}
    header = json.dumps(tensors | {"__metadata__": {"format": "pt"}}).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4096))
