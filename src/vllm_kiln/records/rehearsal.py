"""What a rehearsal showed, as `rehearse --json` prints it and a manifest keeps it."""

from pathlib import Path

from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import Frozen, MinorField
from vllm_kiln.policy.arch import Status


class Launch(Frozen):
    library: str
    name: str
    # One of vLLM's families; or the package, such as torch, that holds it; or "run-time".
    family: str
    status: Status


class ModelResult(Frozen):
    started: bool
    layers: int | None
    kernels: tuple[Launch, ...]
    # The modules that a first start would compile, and how many units each has.
    flashinfer: dict[str, int]
    # vLLM's own words, if it stopped.
    error: str


class Rehearsal(Frozen):
    ok: bool
    subject: str
    profile: str
    driver_cuda: MinorField
    eager: bool
    models: dict[str, ModelResult]
    findings: tuple[Finding, ...]


class Recipe(Frozen):
    """This is how FlashInfer would compile one module: ninja, run in `folder`, makes `library`."""

    name: str
    units: int
    folder: Path
    library: Path
    # Where FlashInfer looks for a copy that was built ahead of time.
    destination: Path
