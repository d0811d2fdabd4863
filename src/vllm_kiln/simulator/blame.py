"""Whether an engine that stopped would have stopped on the real GPU too. Without proof, it is not blamed."""

import os
import re

from vllm_kiln.base.findings import Finding
from vllm_kiln.diagnose.explain import explain_file
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.simulator.engine import Start
from vllm_kiln.simulator.inside.options import OTHER_CONFIG, OWN_CODE, SEVERAL_GPUS

# The causes known to `explain` that neither made-up values nor a shorter model can bring about.
WHEEL_CAUSES = frozenset(
    (
        *("wheel-lacks-family", "wheel-for-other-models", "op-not-compiled", "kernel-arch-missing"),
        *("extension-not-loaded", "extension-stale", "extension-missing", "undefined-symbol-gated-kernel"),
        *("torch-abi-mismatch", "symbol-missing", "deepgemm-missing", "deepgemm-lacks-gpu", "backend-for-other-gpu"),
        *("flashinfer-version-mismatch", "cute-dsl-mismatch", "not-build-int8-unsupported"),
    )
)
# These prove something only where the compilers are the user's. For a wheel they are the rehearsal's own.
COMPILER_CAUSES = frozenset(
    (
        *("triton-ptxas-too-old", "triton-tools-missing", "triton-launcher-failed", "python-headers-missing"),
        *("jit-toolkit-missing", "toolkit-too-old-for-arch", "cuda-headers-missing", "host-compiler-too-new"),
    )
)
# What the engine was kept from: cuDNN, the network, and the model's other files.
_WITHHELD = re.compile(r"(?i)cudnn|offline|tokenizer|processor|speculators")
_OF_VLLM = re.compile(r"\bvllm[./]\w|\.so\b")
_NEEDS_OWN_CODE = "trust_remote_code"
# The error with which vLLM, Transformers and pydantic turn something down on purpose.
_REFUSALS = {"ValueError", "NotImplementedError"}


def may_be_our_doing(start: Start) -> bool:
    answer = start.answer
    put_back = answer.get("put_back", ())
    error = answer.get("error", "")
    # Until the config is read, neither the count of GPUs nor the towers' processor matters.
    is_steered = answer["stage"] != "reading" and (SEVERAL_GPUS in put_back or "made_up_processor" in answer)
    lacks_files = (
        "lacks_headers" in answer or OTHER_CONFIG in put_back or (OWN_CODE in put_back and _NEEDS_OWN_CODE in error)
    )
    return bool(is_steered or lacks_files or start.observed.unmodelled or _WITHHELD.search(error))


def is_refusal(start: Start) -> bool:
    """Say whether vLLM turned the model down before any weight was loaded, and so before any value could matter."""
    is_early = start.answer.get("stage") in ("reading", "configuring", "building")
    return is_early and bool(_REFUSALS & {*start.answer.get("kinds", ())}) and not may_be_our_doing(start)


def is_too_large_for_gpu(start: Start) -> bool:
    """Say whether Triton refused a kernel for its shared memory, which follows from the layers' shapes alone."""
    return "OutOfResources" in start.answer.get("kinds", ()) and SEVERAL_GPUS not in start.answer["put_back"]


def is_broken_import(start: Start, is_users_python: bool) -> bool:
    """For a wheel, the Python is the rehearsal's own, and has none of the packages that only some models need."""
    error = start.answer.get("error", "")
    has_all_packages = is_users_python and not os.environ.get("PYTHONPATH")
    is_missing = "ImportError" in start.answer.get("kinds", ()) and (has_all_packages or _OF_VLLM.search(error))
    is_import = start.answer.get("stage") == "importing" or bool(is_missing)
    return is_import and not start.observed.unmodelled and "cudnn" not in error


def list_causes(start: Start, profile: Profile) -> list[Finding]:
    return [finding for finding in explain_file(start.log, profile=profile) if finding.severity == "error"]


def has_certain_cause(causes: list[Finding], has_own_compilers: bool) -> bool:
    certain = WHEEL_CAUSES | COMPILER_CAUSES if has_own_compilers else WHEEL_CAUSES
    return bool(causes) and causes[0].id in certain
