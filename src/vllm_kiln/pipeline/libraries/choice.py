"""Deciding for each external project alone where it comes from, and fetching it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from packaging.version import Version

from vllm_kiln.base.errors import BuildError, InputError, KilnError
from vllm_kiln.base.findings import sample
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.target import Target
from vllm_kiln.pipeline.libraries.externals import Decision, Externals
from vllm_kiln.pipeline.libraries.official import Changes, fetch_release_wheel, find_changes, read_wheel_release
from vllm_kiln.pipeline.libraries.release import RUST, Share
from vllm_kiln.pipeline.libraries.search import (
    Found,
    Offer,
    Search,
    find_fitting,
    is_bound_to_other_torch,
    list_other_helpers,
)
from vllm_kiln.pipeline.request import Request
from vllm_kiln.policy.releases import find_release
from vllm_kiln.sources.commits import CommitWheels
from vllm_kiln.sources.externals import (
    Declaration,
    External,
    fetch_external,
    list_project_names,
    parse_declaration,
    parse_overrides,
    read_declarations,
)
from vllm_kiln.sources.vllm import Source

# Its build script knows only the machine that it runs on.
_NOT_CROSS_COMPILED = "deepgemm"


def _is_rust(name: str) -> bool:
    return name.startswith(("rust/", "rust-toolchain.toml"))


@dataclass
class _Chooser:
    request: Request
    cache: Cache
    source: Source
    target: Target
    torch: str
    # The official wheels are for this CUDA's major version.
    has_wheels: bool
    decisions: dict[str, Decision] = field(default_factory=dict)
    found: dict[str, Found] = field(default_factory=dict)
    compiled: list[External] = field(default_factory=list)
    # Why no release goes with the source, if none does.
    _unreleased: str = ""

    @property
    def compiles_all(self) -> bool:
        return self.request.externals == "source" or not self.has_wheels

    @cached_property
    def search(self) -> Search:
        wheels = CommitWheels(self.cache, self.target.profile.cpu, self.request.commit_wheels)
        return Search(self.cache, self.source, wheels, is_open=not self.request.release_wheel)

    @cached_property
    def changes(self) -> Changes | None:
        try:
            return find_changes(self.cache, self.request.release_wheel, self.source, self.target)
        except KilnError as error:
            if self.source.is_release and not self.request.externals:
                # For its advice, if the wheel is missing too.
                fetch_release_wheel(self.cache, None, self.source, self.target)
                raise
            self._unreleased = f" No release can stand in: {error.message}"
            return None

    @cached_property
    def base(self) -> Found | None:
        """This is the release's wheel. With --externals release, it is taken even if its source cannot be had."""
        if not self.changes and self.request.externals != "release":
            return None
        wheel = fetch_release_wheel(self.cache, self.request.release_wheel, self.source, self.target)
        theirs = self.changes.release if self.changes else self.source.unpatched
        return Found(Offer(f"release {read_wheel_release(wheel)}", theirs.text, lambda: wheel), wheel)

    def _list_at_hand(self, project: Declaration) -> Iterator[tuple[str, Iterable[Offer]]]:
        offers = {found.wheel: found.offer for found in (self.base, *self.found.values()) if found}
        return ((offer.read(project.file), [offer]) for offer in offers.values())

    def _list_edits(self, project: Declaration) -> list[str]:
        """List the project's files that the user has changed, or may have. A moved pin is no such change."""
        originals = [self.changes.release.text] if self.changes else []
        if (lineage := self.source.lineage) and lineage.base and (upstream := self.search.upstream):
            originals.append(partial(upstream.read, lineage.base))
        # What either has is upstream's: a release's branch gets changes that main lacks at that point.
        edited = {project.file, *project.helpers}
        for read in originals:
            has_rules = parse_declaration(project.name, read(project.file)).rules == project.rules
            edited &= {*list_other_helpers(project, self.source, read), *([] if has_rules else [project.file])}
        return sorted(edited)

    def _find(self, project: Declaration, states: Iterable[tuple[str, Iterable[Offer]]]) -> Found | None:
        def is_usable(wheel: Path) -> bool:
            return not is_bound_to_other_torch(self.cache, wheel, self.torch, project.name)

        return find_fitting(project, self.source, states, partial(self._list_edits, project), is_usable)

    def _can_compile(self, project: Declaration) -> bool:
        return project.name != _NOT_CROSS_COMPILED or self.target.profile.cpu == get_host_cpu()

    def _take(self, name: str, found: Found, reason: str = "") -> None:
        self.found[name] = found
        reason = reason or f"{found.offer.title} has the same pin"
        self.decisions[name] = Decision(origin="wheel", where=found.wheel.name, reason=reason)

    def _stand_in(self, name: str) -> bool:
        """Take the release's in place of this source's, if the user has asked for that."""
        if self.request.externals != "release" or not self.base:
            return False
        get_reporter().warn(f"As asked, {name} will be that of {self.base.wheel.name}, and not this source's.")
        self._take(name, self.base, "--externals release asks for it, though the source has another revision")
        return True

    def _explain_lack(self, project: Declaration) -> str:
        if self.changes and (edited := self._list_edits(project)):
            return f"the source changes {', '.join(edited)}"
        theirs = self.base and self.base.offer.read(project.file)
        if not theirs or not project.has_pin_of(parse_declaration(project.name, theirs)):
            return f"no official wheel that could be had pins {(project.ref or 'its revision')[:9]}"
        return f"the official wheels' libraries do not load with torch {self.torch}"

    def _compile(self, project: Declaration, overrides: dict[str, str], reason: str) -> None:
        if not self._can_compile(project):
            raise InputError(
                f"vLLM needs DeepGEMM on {self.target.profile.name}, and it cannot be cross-compiled, though {reason}.",
                "Build on the target's CPU, or take the release's DeepGEMM with --externals release.",
            )
        try:
            self.compiled.append(external := fetch_external(self.cache, project, overrides))
        except BuildError as error:
            if self.compiles_all or project.name in overrides:
                raise
            other = (
                "take the release's all the same, with --externals release" if self.base else "give a --release-wheel"
            )
            message = f"{error.message}\nIt has to be compiled, since {reason}.{self._unreleased}"
            raise BuildError(message, f"{error.remedy} Or {other}.") from None
        self.decisions[project.name] = Decision(origin="compiled", where=external.pin.origin, reason=reason)

    def decide_used(self, project: Declaration, overrides: dict[str, str]) -> None:
        if project.name in overrides:
            self._compile(project, overrides, "--external names it")
        elif not self.has_wheels:
            self._compile(project, overrides, f"no official wheel is for CUDA {self.target.cuda.major}")
        elif self.compiles_all and self._can_compile(project):
            self._compile(project, overrides, "--externals source asks for it")
        elif found := self._find(project, chain(self._list_at_hand(project), self.search.list_states(project))):
            if self.compiles_all:
                get_reporter().warn(f"DeepGEMM cannot be cross-compiled, so it comes from {found.wheel.name}.")
            self._take(project.name, found)
        elif not self._stand_in(project.name):
            self._compile(project, overrides, self._explain_lack(project))

    def decide_unused(self, project: Declaration) -> None:
        """Take it from a wheel that is at hand anyway, since a model may import it all the same."""
        if not self.compiles_all and (found := self._find(project, self._list_at_hand(project))):
            self._take(project.name, found)
        else:
            reason = f"vLLM does not use it on {self.target.profile.name}"
            self.decisions[project.name] = Decision(origin="left out", reason=reason)

    def _list_own_changes(self) -> frozenset[str]:
        if self.changes and self.source.is_release:
            return self.changes.files
        lineage = self.source.lineage
        return frozenset(self.source.edits) | (lineage.committed | lineage.uncommitted if lineage else frozenset())

    def _is_as_tagged(self, name: str) -> bool:
        """Say whether upstream's tag has the file so. A release's branch gets changes that main lacks at its start."""
        if not (self.source.lineage and (tag := self.source.lineage.tag) and (upstream := self.search.upstream)):
            return False
        text = (self.source.content(name) or b"").decode(errors="replace")
        return bool(text) and upstream.read(f"refs/tags/v{tag.version}", name) == text

    def decide_rust(self) -> None:
        is_changed = self.changes and any(map(_is_rust, self.changes.files))
        off_main = sorted(filter(_is_rust, self._list_own_changes()))
        if self.base and not is_changed:
            self._take(RUST, self.base, f"{self.base.offer.title} has the same sources")
        elif not off_main and (found := self.search.find_commit(_is_rust)):
            self._take(RUST, found, f"{found.offer.title} has the same sources")
        elif self._stand_in(RUST):
            return
        elif edited := [name for name in off_main if not self._is_as_tagged(name)]:
            raise InputError(
                f"The source changes {', '.join(sample(edited))}, and vllm-kiln does not build the Rust programs.",
                "Pass --externals source for a wheel without them, or --externals release for the release's.",
            )
        elif self.source.has("rust"):
            reason = "no official wheel that could be had has the same sources"
            get_reporter().warn(f"The optional Rust programs, such as vllm-rs, are left out, since {reason}.")
            self.decisions[RUST] = Decision(origin="left out", reason=reason)

    def sum_up(self) -> Externals:
        base = None if self.compiles_all else self.base
        wheels = {found.wheel: found.offer.commit for found in (base, *self.found.values()) if found}
        shares = (
            Share(
                wheel,
                tuple(sorted(name for name, found in self.found.items() if found.wheel == wheel)),
                commit,
                is_base=base is not None and wheel == base.wheel,
            )
            for wheel, commit in wheels.items()
        )
        changes = self.changes if wheels else None
        declared = list_project_names(self.source, *([changes.release] if changes else []))
        projects = tuple(sorted(self.compiled, key=lambda project: project.pin.name))
        return Externals(tuple(shares), projects, tuple(sorted(self.decisions.items())), changes, declared)


def choose_externals(request: Request, cache: Cache, source: Source, target: Target, torch: str) -> Externals:
    if request.externals == "none":
        if request.external:
            raise InputError("--external has no use with --externals none.", "Leave one of the two out.")
        return Externals()
    declared = read_declarations(source)
    overrides = parse_overrides(request.external, declared)
    is_asked = bool(request.release_wheel) or request.externals == "release"
    has_wheels = is_asked or find_release(Version(target.vllm)).cuda.major == target.cuda.major
    chooser = _Chooser(request, cache, source, target, torch, has_wheels)
    used = [project for project in declared if target.profile.uses_project(project.name, target.vllm)]
    for name in sorted(overrides.keys() - {project.name for project in used}):
        get_reporter().warn(
            f"--external {name} is ignored, since this build for {target.profile.name} does not use it."
        )
    if not chooser.compiles_all:
        # First, since the fewest wheels have these, and such a wheel may serve the projects too.
        chooser.decide_rust()
        if chooser.base and not source.is_release and (not chooser.changes or chooser.changes.is_assumed):
            get_reporter().warn(f"The externals come from {chooser.base.offer.title}, and this source may pin others.")
    for project in used:
        chooser.decide_used(project, overrides)
    for project in (project for project in declared if project not in used):
        chooser.decide_unused(project)
    return chooser.sum_up()
