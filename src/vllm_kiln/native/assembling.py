"""Planning a rewrite of device code with an assembler of ours, and carrying it out."""

import time
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import as_completed
from contextlib import closing
from dataclasses import replace
from itertools import product

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.progress import reporter
from vllm_kiln.base.threads import Threads
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.machine import Capacity
from vllm_kiln.kernels.elf import Library, refusing_damage
from vllm_kiln.kernels.fatbin import ZSTD_SINCE, entries_of, pack
from vllm_kiln.kernels.stand_in import stand_in_ptx
from vllm_kiln.native.assembler import Assembler, choose_assembler_series, pin_assembler, provision_assembler
from vllm_kiln.native.relocate import relocate
from vllm_kiln.native.rewrite import Edit, Rewrite, is_wanted, plan_edits
from vllm_kiln.policy.arch import cuda_of_ptx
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
    series = choose_assembler_series(max(cuda_of_ptx(edit.image.isa) for edit in rewrite.assemblies), driver)
    return Rewrite(rewrite.edits, pin_assembler(cache, series, rewrite.assembled_for), driver)


def _assembled(edit: Edit, assembler: Assembler, in_place: bool) -> bytes:
    with refusing_damage(edit.library.name), edit.library.file.open("rb") as stream:
        ptx, options = edit.image.code(stream), edit.image.ptxas_options(stream)
    ptx = stand_in_ptx(ptx) if edit.left_out else ptx
    for tight in (False,) if assembler.lz4 else (False, True):
        container = pack(entries_of(assembler.assemble(ptx.rstrip(b"\0"), edit.arch, options, tight)))
        if len(container) <= edit.room or not in_place:
            return container
    raise BuildError(
        f"A unit of {edit.library.name} takes {len(container)} bytes as {edit.arch.sm} code, "
        f"and its container has room for {edit.room}.",
        "This wheel cannot be made native in place. Build from source instead, with `vllm-kiln build`.",
    )


def _assembler(cache: Cache, rewrite: Rewrite) -> Assembler:
    return replace(provision_assembler(cache, rewrite.assembler), lz4=rewrite.driver < ZSTD_SINCE)


def assemble_ahead(cache: Cache, rewrite: Rewrite, edit: Edit) -> None:
    """Into the cache, where `apply_rewrite` finds it."""
    _assembled(edit, _assembler(cache, rewrite), rewrite.is_in_place)


def _containers(cache: Cache, rewrite: Rewrite, capacity: Capacity) -> Generator[tuple[Edit, bytes], None, None]:
    """Each edit with the container that it makes, as soon as that is ready."""
    yield from ((edit, edit.stored()) for edit in rewrite.edits if edit.action != "assemble")
    if not (assemblies := rewrite.assemblies):
        return
    assembler = _assembler(cache, rewrite)
    archs = " and ".join(arch.sm for arch in rewrite.assembled_for)
    stand_ins = sum(bool(edit.left_out) for edit in assemblies)
    others = f", and stand-ins for {stand_ins} that are left out" if stand_ins else ""
    reporter().step(f"Assembling {len(assemblies) - stand_ins} PTX units for {archs}{others}")
    total, finished, started = sum(edit.ptx_bytes for edit in assemblies), 0, time.monotonic()
    with Threads(max(1, min(capacity.cores, capacity.memory_mib // PTXAS_MIB))) as pool:
        jobs = {pool.submit(_assembled, edit, assembler, rewrite.is_in_place): edit for edit in assemblies}
        for done, job in enumerate(as_completed(jobs), 1):
            yield jobs[job], job.result()
            finished += jobs[job].ptx_bytes
            left = (time.monotonic() - started) * (total - finished) / max(1, finished)
            reporter().advance("PTX units", done, len(assemblies), left)


def _write_together(made: Iterable[tuple[Edit, bytes]]) -> None:
    """Join each container's images. Nothing is written before all are made, since the edits read what they replace."""
    libraries: dict[str, dict[int, list[tuple[Edit, bytes]]]] = {}
    for edit, container in made:
        libraries.setdefault(edit.library.name, {}).setdefault(edit.container.offset, []).append((edit, container))
    for containers in libraries.values():
        joined = []
        for parts in containers.values():
            # Assemblies end in any order, and the wheel's bytes must not depend on it.
            parts.sort(key=lambda part: (part[0].arch, part[0].image.offset))
            joined.append((parts[0][0], pack([entry for _, part in parts for entry in entries_of(part)])))
        if all(len(container) <= edit.room for edit, container in joined):
            for edit, container in joined:
                edit.write(container)
        else:
            relocate(joined[0][0].library, {edit.container.offset: container for edit, container in joined})


def apply_rewrite(cache: Cache, rewrite: Rewrite, capacity: Capacity) -> None:
    """Change the libraries' files, which must be private copies."""
    with closing(_containers(cache, rewrite, capacity)) as made:
        if rewrite.is_in_place:
            for edit, container in made:
                edit.write(container)
        else:
            _write_together(made)
