"""Whether a model can run on a GPU, and which kernel families it may launch there."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, sort_by_severity
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.models.config import (
    CONFIG,
    MODELOPT_SIDECAR,
    ModelFiles,
    find_needs,
    find_schemes,
    find_undetected_method,
    find_value,
    may_lack_sidecar,
)
from vllm_kiln.models.limits import SPARSE_ATTENTION
from vllm_kiln.models.parts import ModelCode, find_unused_parts
from vllm_kiln.models.selection import find_unused_families
from vllm_kiln.policy.parts import LeftOut


def find_needed_families(files: ModelFiles, name: str, profile: Profile, in_doubt: bool = True) -> set[str]:
    """Find the profile's families that a build for this model keeps, with or without those that it keeps `in_doubt`."""
    needs = find_needs(files, name)
    left_out = find_unused_families(profile, (), [replace(needs, unsure=needs.unsure and in_doubt)])
    return {family.name for family in profile.list_needed(None)} - {*left_out}


def check_limits(files: ModelFiles, name: str, profile: Profile, vllm: str) -> Iterator[Finding]:
    limits = [limit for scheme in find_schemes(files, name) for limit in scheme.limits]
    limits += [SPARSE_ATTENTION] if find_value(files[CONFIG], "index_topk") else []
    for limit in dict.fromkeys(limits):
        if not (gpus := [gpu.sm for gpu in profile.gpus if limit.applies(gpu, vllm)]):
            continue
        where = f"{name} on {' or '.join(gpus)}"
        # With several GPUs, the model can still be served from another.
        if limit.certain and len(gpus) == len(profile.members):
            yield Finding.error("model-unsupported", f"vLLM {vllm} cannot run {where}: {limit.reason}.", limit.remedy)
        else:
            message = f"vLLM {vllm} {'cannot' if limit.certain else 'may not'} run {where}: {limit.reason}."
            message += "" if limit.certain else " The config spares some layers, which may be enough."
            yield Finding.warning("model-maybe-unsupported", message, limit.remedy)


def _warn_of_assumptions(files: ModelFiles, name: str) -> Iterator[Finding]:
    schemes = find_schemes(files, name)
    for doubt in dict.fromkeys(scheme.doubt for scheme in schemes if scheme.doubt):
        message = f"Every kernel family is kept for {name}, since {doubt}."
        yield Finding.warning("model-unknown-quantisation", message, "To build less, name the kernels with --families.")
    for plugin in dict.fromkeys(scheme.plugin for scheme in schemes if scheme.plugin):
        message = f"Recent releases of vLLM run {name} only with the package {plugin}, which brings its own kernels."
        yield Finding.warning("model-needs-plugin", message, f"Install {plugin} beside vLLM.")
    if undetected := find_undetected_method(files):
        message = f"{name} is quantised according to its {undetected[0]}, which vLLM reads only when told to."
        yield Finding.warning("model-needs-option", message, f"Serve it with --quantization {undetected[1]:.40}.")
    if may_lack_sidecar(files, name):
        yield Finding.warning(
            "model-unknown-quantisation",
            f"Every kernel family is kept for {name}: its config shows no quantisation, but its other files are not "
            f"at hand, and some quantised models say so only in one such as {MODELOPT_SIDECAR}.",
            "To build less, give its whole folder, or its name while Hugging Face can be reached.",
        )


def check_model_fit(files: ModelFiles, name: str, profile: Profile, vllm: str | None = None) -> list[Finding]:
    """Give errors if vLLM cannot run the model on this GPU, and warnings for what was assumed.

    `name` is the MODEL as the user gave it. `vllm` is a release, by default the profile's.
    """
    return sort_by_severity(
        [*check_limits(files, name, profile, vllm or profile.vllm), *_warn_of_assumptions(files, name)]
    )


def choose_families(
    models: Mapping[str, ModelFiles], profile: Profile, families: Collection[str] = (), vllm: str | None = None
) -> tuple[LeftOut, list[Finding]]:
    """Leave out the families that are neither named nor used, with warnings. A model that cannot run is refused."""
    if not models and not families:
        return LeftOut(), []
    findings = [found for name, files in models.items() for found in check_model_fit(files, name, profile, vllm=vllm)]
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise InputError(errors[-1].message, errors[-1].remedy, errors[:-1])
    needs = [find_needs(files, name) for name, files in models.items()]
    return LeftOut(find_unused_families(profile, families, needs)), findings


def choose_parts(
    models: Mapping[str, ModelFiles], profile: Profile, left_out: LeftOut, code: ModelCode | None = None
) -> LeftOut:
    """Also leave out the parts that these models never launch. Without their `code`, more parts stay."""
    return LeftOut(left_out.families, find_unused_parts(models, {*profile.families} - {*left_out.families}, code))


def choose_left_out(models: Mapping[str, ModelFiles], profile: Profile, vllm: str) -> tuple[LeftOut, list[Finding]]:
    """Choose the families and the parts where there is no source to read, as for a retarget."""
    families, findings = choose_families(models, profile, vllm=vllm)
    return choose_parts(models, profile, families), findings


def find_needed(lacking: LeftOut, models: Mapping[str, ModelFiles], profile: Profile, code: ModelCode) -> LeftOut:
    """Find what these models may launch, of all that a wheel is `lacking`."""
    kept = {family for name, files in models.items() for family in find_needed_families(files, name, profile)}
    unused = find_unused_parts(models, kept, code)
    return LeftOut(
        tuple(name for name in lacking.families if name in kept),
        tuple(part for part in lacking.parts if kept.intersection(part.families) and part not in unused),
    )
