"""Whether the host side of each library can load: CPU, symbols, torch, CUDA runtime, glibc and libstdc++."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from packaging.version import Version

from vllm_kiln.base.findings import Finding, Severity, sample
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.elf import Library, read_exports
from vllm_kiln.kernels.subject import Subject
from vllm_kiln.policy.manylinux import find_symbol_limits

_NESTED = r"_Z(T[VISHWT]|GV)?Z?P?K?N?[rVK]*[RO]?"
_TORCH = re.compile(rf"{_NESTED}(3c10|2at|5torch|6caffe2|8pybind11)|aoti_torch_|torch_")
_CXX_RUNTIME = re.compile(rf"{_NESTED}(S[tabsiod]|9__gnu_cxx|10__cxxabiv1)|_Z(n[wa]|d[la])|_ZTIP?K?[a-zD]")


@dataclass(frozen=True)
class Providers:
    """These are the libraries at hand that the subject will be loaded with. If `complete`, there are no others."""

    folders: tuple[Path, ...]
    torch: str
    always: tuple[Path, ...] = ()
    complete: bool = False
    _exports: dict[Path, tuple[frozenset[str], list[str]]] = field(default_factory=dict)

    @classmethod
    def installed(cls, site: Path) -> Self | None:
        info = next(site.glob("torch-*.dist-info"), None)
        return cls((site / "torch/lib",), info.stem.partition("-")[2]) if info else None

    def find(self, soname: str) -> Path | None:
        return next((folder / soname for folder in self.folders if (folder / soname).is_file()), None)

    def find_undefined(self, library: Library) -> set[str]:
        """Find the library's imports that nothing in the closure of what it needs defines."""
        names = {symbol.name for symbol in library.imports}
        queue = [*self.always, *map(self.find, library.needed)]
        seen = set()
        while queue and names:
            if (file := queue.pop(0)) is None or file in seen:
                continue
            seen.add(file)
            if file not in self._exports:
                self._exports[file] = read_exports(file)
            exports, needed = self._exports[file]
            names = names - exports
            queue += map(self.find, needed)
        return names


def _find_newest(library: Library, prefix: str) -> Version:
    numbers = (re.fullmatch(rf"{prefix}_(\d+(\.\d+)*)", version) for version in library.versions)
    return max((Version(match[1]) for match in numbers if match), default=Version("0"))


def check_symbol_versions(libraries: Sequence[Library], limits: dict[str, Version], system: str) -> Iterator[Finding]:
    for prefix, limit in limits.items():
        if too_new := [library for library in libraries if _find_newest(library, prefix) > limit]:
            id_ = "glibc-too-new" if prefix == "GLIBC" else "libstdcxx-too-new"
            message = f"Libraries need a newer {prefix} than the {limit} of {system}, and will not load."
            remedy = "Use a wheel built against an older system. If yours is newer, say so in a profile file."
            evidence = sample(f"{library.name}: {prefix}_{_find_newest(library, prefix)}" for library in too_new)
            yield Finding.error(id_, message, remedy, evidence)


def _check_runtime(libraries: Iterable[Library], profile: Profile, driver: Minor, build: str) -> Iterator[Finding]:
    users: dict[int, list[str]] = {}
    for library in libraries:
        for soname in library.needed:
            if match := re.fullmatch(r"libcudart\.so\.(\d+)(\.\d+)*", soname):
                users.setdefault(int(match[1]), []).append(f"{library.name}: {soname}")
    for major, evidence in users.items():
        if major > driver.major:
            message = f"It needs the CUDA {major} runtime, which a CUDA {driver} driver cannot run."
            remedy = f"Upgrade the driver, or use a wheel for CUDA {driver.major}."
            yield Finding.error("cuda-runtime", message, remedy, sample(evidence))
        elif major < driver.major:
            # On Jetson and Spark, torch comes for the platform's CUDA alone.
            severity: Severity = "error" if profile.platform.shared_memory else "note"
            message = f"It needs libcudart.so.{major}, which a torch for CUDA {driver.major} does not bring."
            remedy = f"Install it beside a torch for CUDA {major}, or build for CUDA {driver.major}: {build}"
            yield Finding.of(severity, "cuda-runtime", message, remedy, sample(evidence))


def _check_symbols(subject: Subject, providers: Providers | None, build: str) -> Iterator[Finding]:
    own = []
    torch = []
    for library in subject.libraries:
        lacking = providers.find_undefined(library) if providers else {symbol.name for symbol in library.imports}
        for symbol in library.imports:
            # A library for one Python version is loaded by that version alone, which may not be the one at hand.
            if symbol.name not in lacking or (".cpython-" in library.name and re.match(r"_?Py", symbol.name)):
                continue
            if _TORCH.match(symbol.name):
                torch.append(f"{library.name}: {symbol.name}")
            # Without the system's libraries at hand, only C++ names can be told to be vLLM's own.
            elif (providers and providers.complete) or (
                symbol.version is None and symbol.name.startswith("_Z") and not _CXX_RUNTIME.match(symbol.name)
            ):
                own.append(f"{library.name}: {symbol.name}")
        if providers:
            sonames = (name for name in library.needed if re.match(r"lib(torch|c10)", name))
            torch += [f"{library.name}: {name}" for name in sonames if not providers.find(name)]
    if own:
        message = (
            "A library uses code that nothing defines, so importing it fails. "
            "The usual cause is a source file left out for this arch while its caller stayed."
        )
        yield Finding.error("undefined-symbol", message, f"Build it again: {build}", sample(own))
    if providers and torch:
        message = f"torch {providers.torch} lacks what the libraries need: it is another version, or has no CUDA."
        remedy = f"Install a CUDA build of {subject.torch or 'the torch that they were built against'}."
        yield Finding.error("torch-abi", message, remedy, sample(torch))
    elif torch:
        stable = not any(": _Z" in line for line in torch)
        abi = "stable ABI" if stable else f"C++ ABI, and load only with {subject.torch or 'their own torch'}"
        message = f"No torch is at hand, so its symbols were not checked. The libraries use torch's {abi}."
        yield Finding.note("torch-unchecked", message, "Pass --python with an environment that has torch.")


def check_linkage(
    subject: Subject, profile: Profile, driver: Minor, providers: Providers | None, build: str
) -> Iterator[Finding]:
    if foreign := [library for library in subject.libraries if library.cpu != profile.cpu]:
        message = f"It is built for the {foreign[0].cpu} CPU, and {profile.name} is {profile.cpu}."
        remedy = f"Take the {profile.cpu} wheel, or build one: {build}"
        yield Finding.error("wrong-cpu", message, remedy, sample(library.name for library in foreign))
    limits = find_symbol_limits(profile.platform.glibc, profile.platform.glibcxx)
    yield from check_symbol_versions(subject.libraries, limits, f"{profile.name}'s system")
    yield from _check_runtime(subject.libraries, profile, driver, build)
    yield from _check_symbols(subject, providers, build)


def uses_cpp_abi(library: Library) -> bool:
    """Say whether it calls torch's C++ interface, which changes with each release, and not only the stable one."""
    return any(symbol.name.startswith("_Z") and _TORCH.match(symbol.name) for symbol in library.imports)
