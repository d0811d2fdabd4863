"""Compiling the simulated GPU, whose sources are in device/, as one library in the place of NVIDIA's."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from vllm_kiln.base.files import hash_file
from vllm_kiln.base.process import Command, run
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.cache.store import Cache
from vllm_kiln.kernels.elf import read_exports
from vllm_kiln.simulator.tools import Tools, name_entry

SOURCES = Path(__file__).with_name("device")
LIBRARY = "libcuda.so.1"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")
# Their own kernels are out of sight, and they reach the driver through its private tables.
_REPLACED = {"libcudart.so.*": "(__)?cuda[A-Z]", "libcublas*.so.*": "cublas[A-Z]", "libnccl.so.*": "nccl[A-Z]"}
_PER_THREAD = ("_ptsz", "_ptds")
# With that hidden inside, it asks nothing of the processes that it is preloaded into.
_OWN_LIBSTDCXX = ("-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,libstdc++.a:libgcc.a:libgcc_eh.a")
# What the CuTe DSL's kernels are launched through. Its shared form has a CUDA runtime inside, and this form has none.
_CUTE_RUNTIME = "libcuda_dialect_runtime_static.a"


def _list_entry_points(include: Path, sites: Iterable[Path]) -> list[str]:
    headers = "".join((include / name).read_text(errors="replace") for name in ("cuda.h", "nvml.h"))
    names = set(re.findall(r"\b(?:cu|nvml)[A-Z]\w+(?=[()\s])", headers))
    for site in sites:
        for pattern, prefix in _REPLACED.items():
            for library in site.glob(f"nvidia/*/lib/{pattern}"):
                names |= {name for name in read_exports(library)[0] if re.match(prefix, name)}
    return sorted(name for name in names if not name.endswith(_PER_THREAD))


def _write_fallbacks(folder: Path, names: list[str]) -> None:
    """Make them weak, so that whatever device/ defines takes their place."""
    caller = "__builtin_return_address(0)"
    fallbacks = (f'[[gnu::weak]] int {name}() {{ return kiln_unmodelled("{name}", {caller}); }}\n' for name in names)
    declaration = "int kiln_unmodelled(const char*, const void*);\n"
    (folder / "fallbacks.cpp").write_text('extern "C" {\n' + declaration + "".join(fallbacks) + "}")
    # There are no streams to tell apart, so a per-thread form is the same call.
    forms = (f"{name}{form} = {name};\n" for name in names if re.match("(__)?cu(?!blas)", name) for form in _PER_THREAD)
    (folder / "forms.ld").write_text("".join(forms))


def _find_cute_runtime(tools: Tools, sites: Iterable[Path]) -> list[Path]:
    folders = (f"nvidia_cutlass_dsl/cu{tools.cuda.major}/lib", "nvidia_cutlass_dsl/lib")
    return [path for site in sites for folder in folders if (path := site / folder / _CUTE_RUNTIME).exists()][:1]


def provide_simulator(cache: Cache, tools: Tools, sites: Sequence[Path]) -> Path:
    """Provide a folder for LD_LIBRARY_PATH, with an entry point for all that the CUDA libraries in `sites` export."""
    names = _list_entry_points(tools.include, sites)
    sources = sorted(SOURCES.iterdir())
    cute = _find_cute_runtime(tools, sites)

    def compile_into(folder: Path) -> None:
        get_reporter().step("Compiling the simulated GPU")
        _write_fallbacks(folder, names)
        units = [*(str(source) for source in sources if source.suffix == ".cpp"), "fallbacks.cpp", "forms.ld"]
        link = ("-shared", f"-Wl,-soname,{LIBRARY},-Bsymbolic", *_OWN_LIBSTDCXX)
        command: Command = [
            tools.find_gnu("g++"),
            "-std=c++17",
            "-w",
            "-fPIC",
            f"-I{tools.include}",
            *units,
            *("-Wl,--whole-archive", *cute, "-Wl,--no-whole-archive"),
            *link,
            "-ldl",
        ]
        run([*command, "-o", LIBRARY], "Compiling the simulated GPU failed", "Please report this.", cwd=folder)
        for name in _OTHER_NAMES:
            (folder / name).symlink_to(LIBRARY)

    return cache.folder(name_entry("device", tools.root.name, names, *map(hash_file, sources + cute)), compile_into)
