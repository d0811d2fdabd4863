"""The one check that runs a wheel's code: does each op that the profile needs have a CUDA kernel?"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from ctypes.util import find_library
from pathlib import Path

import psutil

from vllm_kiln.base.findings import Finding, sample
from vllm_kiln.base.process import capture, get_host_cpu, make_environment
from vllm_kiln.kernels.subject import Subject
from vllm_kiln.policy.families import Family


def check_ops(subject: Subject, families: Sequence[Family], python: Path, build: str) -> Iterator[Finding]:
    libraries = [library for library in subject.libraries if library.containers]
    if any(library.cpu != get_host_cpu() for library in libraries):
        message = f"Op registration is unread: the libraries are not for this {get_host_cpu()} machine."
        yield Finding.warning("ops-unread", message, "Run the check on the target.")
        return
    request = {
        "libraries": [str(library.file.absolute()) for library in libraries],
        "ops": [op for family in families for op in family.ops],
    }
    with tempfile.TemporaryDirectory() as folder:
        if not find_library("cuda"):
            # Registering ops calls nothing in the driver, so any library can stand in under its name.
            libm = next(area.path for area in psutil.Process().memory_maps() if "/libm" in area.path)
            Path(folder, "libcuda.so.1").symlink_to(libm)
        env = make_environment() | {"LD_LIBRARY_PATH": folder}
        result = capture([python, "-I", "-B", Path(__file__).with_name("load_ops.py"), json.dumps(request)], env)
    if result.returncode:
        answer = {"failures": [f"exit status {result.returncode}", *result.stderr.strip().splitlines()[-2:]]}
    else:
        answer = json.loads(result.stdout.splitlines()[-1])
    if answer["failures"]:
        message = f"The libraries do not load in {python}."
        remedy = f"Check that it has a working CUDA build of {subject.torch or 'the torch that they need'}."
        yield Finding.error("load-failed", message, remedy, sample(answer["failures"]))
        return
    for family in families:
        if missing := [op for op in family.ops if op not in answer["cuda"]]:
            message = f"{family.title} ({family.name}): ops have no CUDA kernel registered."
            yield Finding.error("op-missing", message, f"Build it again: {build}", missing)
