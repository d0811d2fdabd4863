"""What a rehearsal showed, as `rehearse --json` prints it and a manifest keeps it."""

from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from vllm_kiln.base.findings import Finding
from vllm_kiln.base.values import Frozen, MinorField, is_unset
from vllm_kiln.policy.arch import Status

# The last is for what the simulated GPU could not follow: it is neither a start nor a failure.
Verdict = Literal["starts", "fails", "not-shown"]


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
    verdict: Verdict
    # What was not checked, because vLLM had to be steered off the path that it takes on the real GPU.
    unchecked: tuple[str, ...] = Field((), exclude_if=is_unset)

    @model_validator(mode="before")
    @classmethod
    def _add_verdict(cls, fields: object) -> object:
        """Older manifests have none."""
        if not isinstance(fields, dict):
            return fields
        return {"verdict": "starts" if fields.get("started") else "fails"} | fields


class Rehearsal(Frozen):
    # Nothing fails, though a model may not have been shown to start.
    ok: bool
    subject: str
    profile: str
    driver_cuda: MinorField
    eager: bool
    models: dict[str, ModelResult]
    findings: tuple[Finding, ...]

    @property
    def started(self) -> tuple[str, ...]:
        return tuple(name for name, result in self.models.items() if result.started)

    @property
    def all_start(self) -> bool:
        return self.ok and len(self.started) == len(self.models)


class Recipe(Frozen):
    """This is how FlashInfer would compile one module: ninja, run in `folder`, makes `library`."""

    name: str
    units: int
    folder: Path
    library: Path
    # Where FlashInfer looks for a copy that was built ahead of time.
    destination: Path
