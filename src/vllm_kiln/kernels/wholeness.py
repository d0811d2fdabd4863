"""Whether a wheel is whole, by its own account: its RECORD, its tags, its imports and its libraries' registrations."""

import re
from collections.abc import Iterable, Iterator

from vllm_kiln.base.findings import Finding, Severity, sample
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.subject import Contents, Subject
from vllm_kiln.policy.known import read_module_policy
from vllm_kiln.wheels.imports import Import, name_module
from vllm_kiln.wheels.tags import Labels

_REMEDY = "Download, build or install it again."
_EXTENSION = re.compile(r"\.(abi3|cpython-[\w-]+)\.so$")
_THIRD_PARTY = re.compile(r"vllm\.third_party\.(\w+)")


def _report_any(
    severity: Severity, id_: str, message: str, evidence: Iterable[str], remedy: str = _REMEDY
) -> Iterator[Finding]:
    if lines := sample(evidence):
        yield Finding.of(severity, id_, message, remedy, lines)


def _check_record(contents: Contents, doubtful: Severity) -> Iterator[Finding]:
    edited = (fault.text for fault in contents.record if fault.edited)
    broken = (fault.text for fault in contents.record if not fault.edited)
    yield from _report_any("error", "record", "The files are not those that the RECORD lists.", broken)
    yield from _report_any(doubtful, "files-edited", "Files have been changed since they were installed.", edited)


def _check_tags(labels: Labels, profile: Profile) -> Iterator[Finding]:
    faults = list(labels.faults)
    platform = profile.platform
    if labels.glibc and labels.glibc > platform.glibc:
        faults.append(f"it is tagged for glibc {labels.glibc}, and {profile.name}'s system has {platform.glibc}")
    yield from _report_any("error", "tags", "The wheel's name or tags do not fit its contents or the platform.", faults)
    if labels.pythons and platform.python not in labels.pythons:
        message = f"The wheel does not install in Python {platform.python}, which {profile.name}'s system has."
        yield Finding.warning("other-python", message, "`vllm-kiln install` brings the Python that it needs.")


def _is_of_unused_project(missing: Import, subject: Subject, contents: Contents, profile: Profile) -> bool:
    """Say whether it is of a project that vLLM does not use on this GPU, which a build from source lacks."""
    if not (match := _THIRD_PARTY.match(missing.whole)) or match[0] in contents.package.modules:
        return False
    wanted = match[1].replace("_", "")
    names = (project.name for project in profile.catalogue.project if project.name.replace("_", "") == wanted)
    return any(subject.vllm and not profile.uses_project(name, subject.vllm) for name in names)


def _check_imports(subject: Subject, contents: Contents, profile: Profile, doubtful: Severity) -> Iterator[Finding]:
    package = contents.package
    policy = read_module_policy()
    roots = {*policy.roots, *contents.scripts}
    required = {"vllm", *contents.scripts, *package.mentioned}
    of_roots = (imported.whole for root in roots for imported in package.imports.get(root, ()))
    at_start = package.find_loaded_with([*required, *of_roots])
    needed = profile.list_needed(subject.vllm)

    def grade(missing: Import) -> Severity | None:
        family = profile.catalogue.classify_library(missing.whole)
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
        lines[grade(missing)].append(f"{missing.whole} is missing, and {missing.importer} imports it")
    yield from _report_any("error", "module-missing", "vLLM imports what is not there.", lines["error"])
    yield from _report_any("warning", "module-missing", "Parts of vLLM import what is not there.", lines["warning"])
    message = f"Parts of vLLM import a project that is not built for {profile.name}, and so will not load."
    remedy = "If your model needs them, build with --externals release, which takes it from the official wheel."
    yield from _report_any("note", "project-not-built", message, lines["note"], remedy)


def _find_library_faults(subject: Subject, profile: Profile) -> Iterator[str]:
    contents = subject.contents
    imported = contents.imported if contents else frozenset()
    libraries = [library for library in subject.libraries if ".so" in library.name and not library.unread]
    modules = {library.name: name_module(library.name) for library in libraries}
    for library in libraries:
        if not profile.has_use_for(family := profile.catalogue.classify_library(library.name)):
            continue
        module = modules[library.name]
        is_module = module in imported or (_EXTENSION.search(library.name) and not library.containers)
        if is_module and module.rpartition(".")[2] not in library.python_modules:
            yield f"{library.name} is not the Python module that its name says"
        if not contents or not (library.containers or module in contents.package.mentioned):
            continue
        if module not in imported and family.library and not imported.isdisjoint(modules.values()):
            yield f"{library.name} lies where nothing imports it"
        files = {name for name in modules if modules[name] == module}
        for python in contents.pythons:
            endings = ("so", "abi3.so", f"cpython-3{python.minor}-{library.cpu}-linux-gnu.so")
            if not any(name.rpartition("/")[2].partition(".")[2] in endings for name in files):
                yield f"{library.name} does not load in Python {python}"
                break


def check_wholeness(subject: Subject, profile: Profile, doubtful: Severity) -> Iterator[Finding]:
    """Check the files, tags and imports. What may do no harm gets the severity `doubtful`."""
    if contents := subject.contents:
        yield from _check_record(contents, doubtful)
        yield from _check_tags(contents.labels, profile) if contents.labels else ()
        yield from _check_imports(subject, contents, profile, doubtful)
    faults = _find_library_faults(subject, profile)
    yield from _report_any("error", "library-unusable", "Python cannot load a library.", faults)


def check_containers(subject: Subject, profile: Profile) -> Iterator[Finding]:
    """Count the containers. Several units may hold one kernel, so one can be lost with every name still there."""
    lines = []
    for library in subject.libraries:
        held = sum(bool(container.images) for container in library.containers)
        is_used = profile.has_use_for(profile.catalogue.classify_library(library.name))
        if is_used and not library.unread and held < library.registered:
            lines.append(f"{library.name}: {held} of {library.registered} are left")
    yield from _report_any("error", "container-lost", "Host code registers device code that is not there.", lines)
