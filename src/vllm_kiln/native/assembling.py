"""Planning a rewrite of device code with an assembler of ours, and carrying it out."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import as_completed
from contextlib import closing
from itertools import product

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.threads import Threads
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.machine import Capacity
from vllm_kiln.kernels.elf import Library, refusing_damage
from vllm_kiln.kernels.fatbin import pack, read_entries
from vllm_kiln.kernels.stub import make_stub_ptx
from vllm_kiln.native.assembler import Assembler, choose_assembler_series, pin_assembler, provision_assembler
from vllm_kiln.native.relocate import relocate
from vllm_kiln.native.rewrite import Edit, Rewrite, is_wanted, plan_edits
from vllm_kiln.policy.arch import find_cuda_for_ptx
from vllm_kiln.policy.parts import NOTHING_LEFT_OUT, LeftOut

PTXAS_MIB = 1024


def plan_rewrite(
    cache: Cache, libraries: Sequence[Library], profile: Profile, driver: Minor, left_out: LeftOut = NOTHING_LEFT_OUT
) -> Rewrite:
    """Give each container what any of the GPUs needs of it, once, and a placeholder only if none needs anything."""
    edits: dict[tuple[str, int, object], Edit] = {}
    for member, library in product(profile.members, libraries):
        for edit in plan_edits(library, member, driver, left_out) if is_wanted(library, member) else ():
            made = {"assemble": edit.arch, "keep": edit.image.offset, "placeholder": None}[edit.action]
            edits.setdefault((library.name, edit.container.offset, made), edit)
    used = {(name, offset) for name, offset, made in edits if made}
    rewrite = Rewrite(tuple(edit for (name, offset, made), edit in edits.items() if made or (name, offset) not in used))
    if not rewrite.assemblies:
        return rewrite
    series = choose_assembler_series(max(find_cuda_for_ptx(edit.image.isa) for edit in rewrite.assemblies), driver)
    return Rewrite(rewrite.edits, pin_assembler(cache, series, rewrite.assembled_for), driver)


def _assemble_container(edit: Edit, assembler: Assembler, in_place: bool) -> bytes:
    with refusing_damage(edit.library.name), edit.library.file.open("rb") as stream:
        ptx = edit.image.code(stream)
        options = edit.image.read_ptxas_options(stream)
    ptx = make_stub_ptx(ptx) if edit.left_out else ptx
    for tight in (False,) if assembler.lz4 else (False, True):
        container = pack(read_entries(assembler.assemble(ptx.rstrip(b"\0"), edit.arch, options, tight)))
        if len(container) <= edit.room or not in_place:
            return container
    raise BuildError(
        f"A unit of {edit.library.name} takes {len(container)} bytes as {edit.arch.sm} code, "
        f"and its container has room for {edit.room}.",
        "This wheel cannot be made native in place. Build from source instead, with `vllm-kiln build`.",
    )


def assemble_ahead(cache: Cache, rewrite: Rewrite, edit: Edit) -> None:
    """Assemble into the cache, where `apply_rewrite` finds it."""
    _assemble_container(edit, provision_assembler(cache, rewrite.assembler, rewrite.driver), rewrite.is_in_place)


def _make_containers(cache: Cache, rewrite: Rewrite, capacity: Capacity) -> Generator[tuple[Edit, bytes], None, None]:
    """Give each edit with the container that it makes, as soon as that is ready."""
    yield from ((edit, edit.pack_unchanged()) for edit in rewrite.edits if edit.action != "assemble")
    if not (assemblies := rewrite.assemblies):
        return
    assembler = provision_assembler(cache, rewrite.assembler, rewrite.driver)
    archs = " and ".join(arch.sm for arch in rewrite.assembled_for)
    stubs = sum(bool(edit.left_out) for edit in assemblies)
    others = f", and stand-ins for {stubs} that are left out" if stubs else ""
    get_reporter().step(f"Assembling {len(assemblies) - stubs} PTX units for {archs}{others}")
    total = remaining = sum(edit.ptx_bytes for edit in assemblies)
    started = time.monotonic()
    with Threads(max(1, min(capacity.cores, capacity.memory_mib // PTXAS_MIB))) as pool:
        jobs = {pool.submit(_assemble_container, edit, assembler, rewrite.is_in_place): edit for edit in assemblies}
        for done, job in enumerate(as_completed(jobs), 1):
            yield jobs[job], job.result()
            remaining -= jobs[job].ptx_bytes
            left = (time.monotonic() - started) * remaining / max(1, total - remaining)
            get_reporter().advance("PTX units", done, len(assemblies), left)


def _write_together(made: Iterable[tuple[Edit, bytes]]) -> None:
    """Join each container's images. Nothing is written before all are made, since the edits read what they replace."""
    entries: dict[tuple[str, int], list[bytes]] = defaultdict(list)
    libraries: dict[str, dict[int, Edit]] = defaultdict(dict)
    # Assemblies end in any order, and the wheel's bytes must not depend on it.
    for edit, container in sorted(made, key=lambda pair: (pair[0].arch, pair[0].image.offset)):
        entries[edit.library.name, edit.container.offset] += read_entries(container)
        libraries[edit.library.name][edit.container.offset] = edit
    for name, edits in libraries.items():
        joined = {offset: pack(entries[name, offset]) for offset in edits}
        if all(len(joined[offset]) <= edit.room for offset, edit in edits.items()):
            for offset, edit in edits.items():
                edit.write(joined[offset])
        else:
            relocate(edits.popitem()[1].library, joined)


def apply_rewrite(cache: Cache, rewrite: Rewrite, capacity: Capacity) -> None:
    """Change the libraries' files, which must be private copies."""
    with closing(_make_containers(cache, rewrite, capacity)) as made:
        if rewrite.is_in_place:
            for edit, container in made:
                edit.write(container)
        else:
            _write_together(made)
