"""Damage a sound wheel in many ways, and count how often `verify --strict` misses it.

`damage_wheel.py WHEEL PROFILE [COUNT]`. Each damage would stop an installer, an import or a launch on that GPU.
Unless a damage is about the RECORD, the RECORD is rewritten to match it. The damages are seeded, and all differ.
"""

import ast
import hashlib
import importlib.util
import itertools
import random
import shutil
import struct
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import zstandard

from vllm_kiln.base.errors import InputError
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.kernels.coverage import list_kernels
from vllm_kiln.kernels.cubin import read_cubin_kernels
from vllm_kiln.kernels.fatbin import pack
from vllm_kiln.kernels.subject import open_subject, read_wheel
from vllm_kiln.kernels.verify import Check, verify
from vllm_kiln.wheels.record import hash_for_record

START = ("vllm", "vllm.platforms.cuda", "vllm.v1.worker.gpu_worker", "vllm.vllm_flash_attn")
OTHER_CPU = {"x86_64": "aarch64", "aarch64": "x86_64"}


@dataclass
class Damage:
    # New content by name; None removes the member.
    members: dict[str, bytes | None] = field(default_factory=dict)
    filename: str = ""
    rewrite_record: bool = True
    # Where a byte of the zip itself is changed.
    zip_offset: int | None = None

    def digest(self) -> str:
        hashes = {name: data and hashlib.sha256(data).digest() for name, data in self.members.items()}
        return repr((hashes, self.filename, self.rewrite_record, self.zip_offset))


class Victim:
    """This is a sound wheel, and the parts of it without which vLLM cannot start on the GPU."""

    def __init__(self, path: Path, profile: Profile, scratch: Path) -> None:
        self.path = path
        self.profile = profile
        self.zip = zipfile.ZipFile(path)
        self.random = random.Random(0)
        self.names = [name for name in self.zip.namelist() if not name.endswith("/")]
        self.info = next(name for name in self.names if name.endswith(".dist-info/RECORD")).removesuffix("/RECORD")
        subject = read_wheel(path, scratch)
        needed = {family.name for family in profile.list_needed(subject.vllm)}
        found = (kernel for library in subject.libraries for kernel in list_kernels(library, profile))
        self.kernels = [kernel for kernel in found if kernel.family in needed and kernel.image]
        self.files = {library.name: library.file for library in subject.libraries}

    @cached_property
    def loaded(self) -> dict[str, list[str]]:
        """Find the Python files that start-up imports, by Python's own parser, with the names taken from each."""
        files = {name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): name for name in self.names}
        found = {}
        queue = [(module, "") for module in START]
        while queue:
            module, name = queue.pop()
            if f"{module}.{name}" in files:
                module = f"{module}.{name}"
                name = ""
            if not (file := files.get(module, "")).endswith(".py"):
                continue
            if file not in found:
                package = module if file.endswith("__init__.py") else module.rpartition(".")[0]
                for node in ast.parse(self.zip.read(file)).body:
                    if isinstance(node, ast.Import):
                        queue += [(alias.name, "") for alias in node.names]
                    elif isinstance(node, ast.ImportFrom):
                        origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                        queue += [(origin, alias.name) for alias in node.names if alias.name != "*"]
            found.setdefault(file, []).extend(filter(None, [name]))
        return found

    def pick(self, items):
        return self.random.choice(list(items))

    def pick_library(self) -> str:
        return self.pick(sorted({kernel.library for kernel in self.kernels}))

    def written(self, library: str, *edits: tuple[int, bytes]) -> Damage:
        data = bytearray(self.files[library].read_bytes())
        for offset, new in edits:
            data[offset : offset + len(new)] = new
        return Damage({library: bytes(data)})

    def edit_cubin(self, edit) -> Damage:
        """Edit the cubin of a kernel that no other unit holds."""
        counts = Counter(kernel.name for kernel in self.kernels)
        kernel = self.pick(one for one in self.kernels if counts[one.name] == 1 and one.image.kind == "cubin")
        with self.files[kernel.library].open("rb") as stream:
            cubin = edit(kernel.image.code(stream), kernel.name)
            header = bytearray(kernel.image.entry(stream)[: kernel.image.header_size])
        body = zstandard.compress(cubin, 12)
        padded = body + bytes(-len(body) % 8)
        struct.pack_into("<QI", header, 8, len(padded), len(body))
        struct.pack_into("<Q8xQ", header, 40, kernel.image.flags & ~0x2000 | 0x8000, len(cubin))
        container = pack([header + padded]).ljust(kernel.container.size, b"\0")
        fits = len(container) == kernel.container.size
        return self.written(kernel.library, (kernel.container.offset, container)) if fits else self.edit_cubin(edit)

    def write(self, damage: Damage, folder: Path) -> Path:
        """Write the damaged wheel by appending to a copy, since packing a release again takes a minute."""
        path = shutil.copyfile(self.path, folder / (damage.filename or self.path.name))
        members = dict(damage.members)
        record = f"{self.info}/RECORD"
        if damage.rewrite_record:
            rows = [row for row in self.zip.read(record).decode().splitlines() if row.split(",")[0] not in members]
            rows += [
                f"{name},{hash_for_record([data])},{len(data)}" for name, data in members.items() if data is not None
            ]
            members[record] = "\n".join(rows).encode()
        with zipfile.ZipFile(path, "a") as wheel:
            wheel.filelist = [member for member in wheel.filelist if member.filename not in members]
            wheel.NameToInfo = {}
            wheel.comment = b""
            for name, data in members.items():
                if data is not None:
                    wheel.writestr(name, data)
        if damage.zip_offset is not None:
            with path.open("r+b") as stream:
                stream.seek(damage.zip_offset)
                byte = stream.read(1)[0]
                stream.seek(damage.zip_offset)
                stream.write(bytes([byte ^ 0xFF]))
        return path


KINDS = []


def kind(function):
    KINDS.append(function)
    return function


@kind
def member_gone(victim):
    return Damage({victim.pick(victim.names): None}, rewrite_record=False)


@kind
def member_changed(victim):
    name = victim.pick(name for name in victim.names if not name.endswith("RECORD"))
    data = victim.zip.read(name)
    place = victim.random.randint(0, len(data))
    return Damage({name: data[:place] + b"\xff" + data[place:]}, rewrite_record=False)


@kind
def bad_crc(victim):
    member = victim.pick(member for member in victim.zip.infolist() if member.compress_size > 64)
    with victim.path.open("rb") as stream:
        stream.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
    return Damage(rewrite_record=False, zip_offset=start + victim.random.randrange(member.compress_size - 8))


@kind
def metadata_gone(victim):
    return Damage({f"{victim.info}/{victim.pick(['WHEEL', 'METADATA'])}": None})


@kind
def module_gone(victim):
    return Damage({victim.pick(file for file, names in victim.loaded.items() if names or "__init__" not in file): None})


@kind
def module_emptied(victim):
    return Damage({victim.pick(file for file, names in victim.loaded.items() if names): b""})


@kind
def package_gone(victim):
    folder = victim.pick(victim.loaded).rpartition("/")[0] + "/"
    return Damage({name: None for name in victim.names if name.startswith(folder) and name.endswith(".py")})


@kind
def library_gone_or_moved(victim):
    name = victim.pick_library()
    places = (f"build/lib/{name}", Path(name).name, name.replace("vllm/", "vllm/lib/"), f"{name}.1", f"{name}.bak")
    moved = {victim.pick(places): victim.zip.read(name)} if victim.random.random() < 0.8 else {}
    return Damage({name: None, **moved})


@kind
def library_for_another_python(victim):
    name = victim.pick_library()
    other = name.replace("abi3", f"cpython-3{victim.random.randint(6, 16)}-{victim.profile.cpu}-linux-gnu")
    return Damage({name: None, other: victim.zip.read(name)})


@kind
def library_swapped(victim):
    name = victim.pick_library()
    return Damage({name: victim.pick(file for other, file in victim.files.items() if other != name).read_bytes()})


@kind
def library_cut(victim):
    data = victim.files[name := victim.pick_library()].read_bytes()
    return Damage({name: data[: victim.random.randrange(len(data))]})


@kind
def library_for_another_cpu(victim):
    machine = victim.pick([183 if victim.profile.cpu == "x86_64" else 62, 21, 243])
    return victim.written(victim.pick_library(), (18, struct.pack("<H", machine)))


@kind
def containers_zeroed(victim):
    library = victim.pick_library()
    containers = (kernel.container for kernel in victim.kernels if kernel.library == library)
    spans = sorted({(container.offset, container.size) for container in containers})
    chosen = victim.random.sample(spans, victim.pick([1, victim.random.randint(1, len(spans))]))
    return victim.written(library, *((offset, bytes(size)) for offset, size in chosen))


@kind
def container_emptied(victim):
    kernel = victim.pick(victim.kernels)
    return victim.written(kernel.library, (kernel.container.offset, pack([]).ljust(kernel.container.size, b"\0")))


@kind
def images_for_another_gpu(victim):
    kernel = victim.pick(victim.kernels)
    sm = struct.pack("<I", victim.random.randint(130, 199))
    return victim.written(kernel.library, *((image.offset + 28, sm) for image in kernel.container.images))


@kind
def image_mislabelled(victim):
    sm = victim.random.randint(50, 75)
    return victim.edit_cubin(lambda cubin, _: cubin[:48] + bytes([sm, sm]) + cubin[50:])


@kind
def image_blanked(victim):
    kernel = victim.pick(victim.kernels)
    blank = bytes(victim.random.randint(4, kernel.image.padded_size))
    return victim.written(kernel.library, (kernel.image.offset + kernel.image.header_size, blank))


@kind
def kernel_renamed(victim):
    letter = victim.pick("QWXYZ")
    return victim.edit_cubin(lambda cubin, name: cubin.replace(f"{name}\0".encode(), f"{name[:-1]}{letter}\0".encode()))


@kind
def kernel_blanked(victim):
    def blank(cubin, name):
        code = bytes(dict(read_cubin_kernels(cubin))[name])
        length = victim.random.randint(32, len(code))
        return cubin.replace(code, bytes(length) + code[length:])

    return victim.edit_cubin(blank)


@kind
def wrong_name(victim):
    project, version, python, abi, platform = victim.path.stem.split("-")
    cpu = victim.profile.cpu
    number = victim.random.randint(50, 99)
    platforms = (platform.replace(cpu, OTHER_CPU[cpu]), "win_amd64", "any", f"manylinux_2_{number}_{cpu}")
    choices = [
        *((version, python, abi, other) for other in platforms),
        *((version, *tag, platform) for tag in (("cp27", "cp27mu"), ("pp310", "pypy310_pp73"), ("cp311", "cp312"))),
        (f"0.{number}.0", python, abi, platform),
    ]
    return Damage(filename="-".join((project, *victim.pick(choices))) + ".whl")


@kind
def wrong_wheel_file(victim):
    text = victim.zip.read(name := f"{victim.info}/WHEEL")
    cpu = victim.profile.cpu
    old, new = victim.pick([(cpu, OTHER_CPU[cpu]), ("Wheel-Version: 1", "Wheel-Version: 2"), ("Tag:", "Tog:")])
    return Damage({name: text.replace(old.encode(), new.encode())})


def passes(wheel: Path, profile: Profile, scratch: Path) -> bool:
    try:
        with open_subject(wheel, scratch) as subject:
            return verify(subject, Check(profile, profile.platform.driver_cuda, strict=True)).ok
    except InputError:
        return False


def run_trials(wheel: Path, profile: Profile, count: int, scratch: Path) -> Iterator[tuple[str, list[str], bool]]:
    """Give the kind of each damage, the members that it touched, and whether the wheel still passed."""
    victim = Victim(wheel, profile, scratch / "sound")
    seen = set()
    if not passes(victim.write(Damage(), scratch), profile, scratch):
        sys.exit("The wheel must pass before it is damaged.")
    for make in itertools.cycle(KINDS):
        if len(seen) == count:
            return
        if (damage := make(victim)).digest() not in seen:
            seen.add(damage.digest())
            damaged = victim.write(damage, scratch)
            yield make.__name__, [*damage.members][:3], passes(damaged, profile, scratch)
            damaged.unlink()


if __name__ == "__main__":
    wanted = int(sys.argv[3]) if sys.argv[3:] else 3 * len(KINDS)
    results = []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for name, touched, passed in run_trials(Path(sys.argv[1]), find_profile(sys.argv[2]), wanted, Path(folder)):
            print("MISSED" if passed else "caught", name, *touched, flush=True)
            results.append(passed)
    print(f"{sum(results)} of {len(results)} damaged wheels passed.")
    sys.exit(any(results))
