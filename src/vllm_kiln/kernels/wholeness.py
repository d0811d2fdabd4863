"""Whether a wheel is whole, by its own account: its RECORD, its tags, its imports and its libraries' registrations."""

import re
from collections.abc import Iterable, Iterator

from vllm_kiln.base.findings import Finding, Severity, sample
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.elf import Library, read_exports
from vllm_kiln.kernels.subject import Contents, Subject
from vllm_kiln.policy.known import module_policy
from vllm_kiln.wheels.imports import Import, module_name

_REMEDY = "Download, build or install it again."
_EXTENSION = re.compile(r"\.(abi3|cpython-[\w-]+)\.so$")
_THIRD_PARTY = re.compile(r"vllm\.third_party\.(\w+)")


def _finding(
    severity: Severity, id_: str, message: str, evidence: Iterable[str], remedy: str = _REMEDY
) -> Iterator[Finding]:
    if lines := sample(evidence):
        yield Finding.of(severity, id_, message, remedy, lines)


def _record_findings(contents: Contents, doubtful: Severity) -> Iterator[Finding]:
    edited, broken = ([it.text for it in contents.record if it.edited is kind] for kind in (True, False))
    yield from _finding("error", "record", "The files are not those that the RECORD lists.", broken)
    yield from _finding(doubtful, "files-edited", "Files have been changed since they were installed.", edited)


def _tag_findings(contents: Contents, profile: Profile) -> Iterator[Finding]:
    if not (labels := contents.labels):
        return
    faults, platform = list(labels.faults), profile.platform
    if labels.glibc and labels.glibc > platform.glibc:
        faults.append(f"it is tagged for glibc {labels.glibc}, and {profile.name}'s system has {platform.glibc}")
    yield from _finding("error", "tags", "The wheel's name or tags do not fit its contents or the platform.", faults)
    if labels.pythons and platform.python not in labels.pythons:
        message = f"The wheel does not install in Python {platform.python}, which {profile.name}'s system has."
        yield Finding.warning("other-python", message, "`vllm-kiln install` brings the Python that it needs.")


def _is_of_unused_project(missing: Import, subject: Subject, contents: Contents, profile: Profile) -> bool:
    """A build from source has no part of a project that vLLM does not use on its GPU."""
    if not (match := _THIRD_PARTY.match(missing.whole)) or match[0] in contents.package.modules:
        return False
    names = (it.name for it in profile.catalogue.project if it.name.replace("_", "") == match[1].replace("_", ""))
    return any(subject.vllm and not profile.uses_project(name, subject.vllm) for name in names)


def _import_findings(subject: Subject, contents: Contents, profile: Profile, doubtful: Severity) -> Iterator[Finding]:
    package, policy = contents.package, module_policy()
    roots = {*policy.roots, *contents.scripts}
    required = {"vllm", *contents.scripts, *package.mentioned}
    at_start = package.loaded_with([*required, *(it.whole for root in roots for it in package.imports.get(root, ()))])
    needed = profile.needs(subject.vllm)

    def severity(missing: Import) -> Severity | None:
        family = profile.catalogue.of_library(missing.whole)
        if family.external:
            return "error" if family in needed else None
        if missing.importer in roots or (missing.unconditional and missing.importer in at_start):
            return "error"
        if not missing.unconditional or missing.whole in policy.stale:
            return None
        return "note" if _is_of_unused_project(missing, subject, contents, profile) else doubtful

    lines: dict[Severity | None, list[str]] = {"error": [], "warning": [], "note": [], None: []}
    lines["error"] += (f"{name} is missing" for name in sorted(required) if not package.modules.get(name))
    for missing in package.unresolved:
        lines[severity(missing)].append(f"{missing.whole} is missing, and {missing.importer} imports it")
    yield from _finding("error", "module-missing", "vLLM imports what is not there.", lines["error"])
    yield from _finding("warning", "module-missing", "Parts of vLLM import what is not there.", lines["warning"])
    message = f"Parts of vLLM import a project that is not built for {profile.name}, and so will not load."
    remedy = "If your model needs them, build with --externals release, which takes it from the official wheel."
    yield from _finding("note", "project-not-built", message, lines["note"], remedy)


def _has_init(library: Library) -> bool:
    return f"PyInit_{module_name(library.name).rpartition('.')[2]}" in read_exports(library.file)[0]


def _library_faults(subject: Subject, profile: Profile) -> Iterator[str]:
    contents = subject.contents
    imports = [it for found in contents.package.imports.values() for it in found] if contents else []
    imported = {name for it in imports for name in (it.module, it.whole)}
    libraries = [it for it in subject.libraries if ".so" in it.name and not it.unread]
    modules = {library.name: module_name(library.name) for library in libraries}
    for library in libraries:
        family, is_imported = profile.catalogue.of_library(library.name), modules[library.name] in imported
        if not profile.has_use_for(family):
            continue
        if (is_imported or (_EXTENSION.search(library.name) and not library.containers)) and not _has_init(library):
            yield f"{library.name} is not the Python module that its name says"
        if not contents or not (library.containers or modules[library.name] in contents.package.mentioned):
            continue
        if not is_imported and family.library and not imported.isdisjoint(modules.values()):
            yield f"{library.name} lies where nothing imports it"
        files = {name for name, module in modules.items() if module == modules[library.name]}
        for python in contents.pythons:
            endings = ("so", "abi3.so", f"cpython-3{python.minor}-{library.cpu}-linux-gnu.so")
            if not any(name.rpartition("/")[2].partition(".")[2] in endings for name in files):
                yield f"{library.name} does not load in Python {python}"
                break


def wholeness_findings(subject: Subject, profile: Profile, doubtful: Severity) -> Iterator[Finding]:
    """`doubtful` is for what may do no harm."""
    if contents := subject.contents:
        yield from _record_findings(contents, doubtful)
        yield from _tag_findings(contents, profile)
        yield from _import_findings(subject, contents, profile, doubtful)
    yield from _finding("error", "library-unusable", "Python cannot load a library.", _library_faults(subject, profile))


def container_findings(subject: Subject, profile: Profile) -> Iterator[Finding]:
    """Several units may hold one kernel, so a container can be lost although every name is still there."""
    used = (it for it in subject.libraries if profile.has_use_for(profile.catalogue.of_library(it.name)))
    counts = ((it, sum(bool(container.images) for container in it.containers)) for it in used if not it.unread)
    lines = (f"{it.name}: {held} of {it.registered} are left" for it, held in counts if held < it.registered)
    yield from _finding("error", "container-lost", "Host code registers device code that is not there.", lines)
