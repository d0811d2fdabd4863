"""The first things that a request names: its source, its patches and its models."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from packaging.requirements import Requirement

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.files import expand_user, require_disk
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import Target, resolve
from vllm_kiln.host.machine import read_requested_jobs
from vllm_kiln.models.architectures import read_model_code
from vllm_kiln.models.fit import choose_families, choose_parts
from vllm_kiln.models.hub import read_models
from vllm_kiln.pipeline.request import Request
from vllm_kiln.policy.parts import LeftOut
from vllm_kiln.policy.releases import parse_release
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.patches import Patch, read_patch, require_diff
from vllm_kiln.sources.remote import fetch_pull_request, fetch_source
from vllm_kiln.sources.urls import split_pull_request, split_url
from vllm_kiln.sources.vllm import Source, open_source
from vllm_kiln.toolchain.own import choose_versions
from vllm_kiln.toolchain.pins import require_buildable

_SOURCE_DISK_GIB = 1


def open_request(request: Request, cache: Cache) -> tuple[Target, Source]:
    """Refuse what is impossible before anything is downloaded, then fetch the source."""
    cuda, python = choose_versions(request.own, request.cuda, request.python_version)

    def resolve_target(version: str) -> Target:
        target = resolve(request.profile, version, cuda, python)
        require_buildable(target, request.own)
        return target

    read_requested_jobs(request.jobs)
    wanted = (request.vllm or request.profile.vllm).strip()
    if remote := split_url(wanted):
        source = fetch_source(cache, *remote, request.vllm_version)
    elif "/" in wanted or wanted.startswith((".", "~")) or wanted.endswith(".tar.gz") or Path(wanted).is_dir():
        source = open_source(expand_user(wanted), cache, request.vllm_version)
    else:
        if request.vllm_version and not request.locked:
            raise InputError(f"--vllm-version has no use with the release {wanted}.", "Name your source with --vllm.")
        index = Index(cache)
        version = resolve_target(index.find_latest("vllm") if wanted.lower() == "latest" else wanted).vllm
        require_disk(cache.root, _SOURCE_DISK_GIB)
        source = replace(open_source(index.fetch_sdist("vllm", version), cache), is_from_index=True)
    return resolve_target(source.version), source


def leave_out_families(request: Request) -> LeftOut:
    try:
        release = str(parse_release(request.vllm or request.profile.vllm))
    except InputError:
        # The version of a checkout or of `latest` is not known yet, so it is judged as the profile's release.
        release = None
    left_out, warnings = choose_families(read_models(request.for_model), request.profile, request.families, release)
    for warning in warnings:
        get_reporter().warn(f"{warning.message} {warning.remedy}")
    return left_out


def leave_out_parts(request: Request, source: Source, left_out: LeftOut) -> LeftOut:
    """Add no part with --families, which asks for whole families. A patch may have a model call any kernel."""
    models = {} if request.families else read_models(request.for_model)
    code = None if request.patches or request.pr else partial(read_model_code, source.tree)
    return choose_parts(models, request.profile, left_out, code)


def read_user_patches(request: Request, cache: Cache) -> list[Patch]:
    given = list(map(read_patch, request.patches))
    for patch in given:
        require_diff(patch)
    pulls = (split_pull_request(str(pull), request.pr_repo) for pull in request.pr)
    return [*given, *(fetch_pull_request(cache, *pull) for pull in pulls)]


def list_build_requirements(request: Request, source: Source) -> list[Requirement]:
    if not request.torch:
        return source.build_requires
    if request.own.python:
        raise InputError("--torch has no use with --python PATH, which brings its torch.", "Leave one of the two out.")
    others = (requirement for requirement in source.build_requires if requirement.name != "torch")
    return [*others, Requirement(f"torch=={request.torch}")]
