"""Choosing where the external projects come from, and fetching them."""

from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from vllm_kiln.build.externals import release_wheel
from vllm_kiln.build.request import ExternalsRoute, Request
from vllm_kiln.cache import Cache
from vllm_kiln.errors import BuildError, InputError
from vllm_kiln.machine import host_cpu
from vllm_kiln.sources.externals import External, declared_externals, fetch_external, parse_overrides
from vllm_kiln.sources.vllm import Source
from vllm_kiln.targets.resolve import Target, release_facts


@dataclass(frozen=True)
class Supply:
    route: ExternalsRoute
    wheel: Path | None = None
    projects: tuple[External, ...] = ()


def _from_source(request: Request, cache: Cache, source: Source, target: Target) -> Supply:
    profile, declared = target.profile, declared_externals(source)
    overrides = parse_overrides(request.external_sources, declared)
    unused = {it.name for it in profile.catalogue.family if not profile.has_use_for(it)}
    if profile.cpu != host_cpu() and any(project.name == "deepgemm" for project in declared):
        cache.reporter.warn(
            "DeepGEMM's own build script cannot cross-compile, so it is left out. vLLM runs without it."
        )
        unused.add("deepgemm")
    wanted = (project for project in declared if project.name not in unused)
    return Supply("source", projects=tuple(fetch_external(cache, project, overrides) for project in wanted))


def supply_externals(request: Request, cache: Cache, source: Source, target: Target) -> Supply:
    route = request.externals
    if request.external_sources and route not in (None, "source"):
        raise InputError(f"--external has no use with --externals {route}.", "Leave one of the two out.")
    if route == "none":
        return Supply("none")
    if route == "source" or request.external_sources:
        return _from_source(request, cache, source, target)
    if route is None and not request.release_wheel:
        if release_facts(Version(target.vllm)).cuda.major != target.cuda.major:
            return _from_source(request, cache, source, target)
        if not source.is_release:
            try:
                return _from_source(request, cache, source, target)
            except BuildError as error:
                cache.reporter.warn(f"{error.message.splitlines()[0].rstrip(':')}. Using --externals release.")
    return Supply("release", release_wheel(cache, request.release_wheel, source, target))
