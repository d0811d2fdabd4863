"""Installing a pinned toolchain in the cache."""

import re
import shutil
from pathlib import Path

from vllm_kiln.base.files import hash_text
from vllm_kiln.base.process import run
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.threads import run_concurrently
from vllm_kiln.cache.kinds import COMPLETE
from vllm_kiln.cache.store import Cache
from vllm_kiln.records.pins import ToolchainPins
from vllm_kiln.toolchain import conda, pypi
from vllm_kiln.toolchain.layout import Toolchain
from vllm_kiln.toolchain.libstdcxx import IOSTREAM_MARKER, link_new_symbols_statically
from vllm_kiln.toolchain.own import NOTHING_OWN, Own, require_pinned

DISK_GIB = 12

# GCC 14 calls this, and a libstdc++ old enough for manylinux_2_28 lacks it. torch exports the other new ones.
_COMPAT = """\
#include <cxxabi.h>
#include <exception>
extern "C" [[gnu::visibility("hidden"), noreturn]] void __cxa_call_terminate(void* thrown) noexcept {
  if (thrown) abi::__cxa_begin_catch(thrown);
  std::terminate();
}
"""


def name_toolchain_entry(pins: ToolchainPins, own: Own = NOTHING_OWN) -> str:
    name = f"toolchains/{pins.digest()[:16]}"
    if not pins.own:
        return name
    # The folder links to the user's files, so the same files in another place need another.
    places = (own.torch and (own.torch.folder, own.torch.environment.sites), own.toolkit and own.toolkit.home)
    return f"{name}-{hash_text(repr(places))[:8]}"


def link_unversioned(folder: Path) -> None:
    """Add the `libX.so` names that the linker looks for, which PyPI's CUDA libraries lack."""
    for library in sorted(folder.glob("lib*.so.*")):
        link = folder / (library.name.partition(".so.")[0] + ".so")
        if not link.exists() and not link.is_symlink():
            link.symlink_to(library.name)


def _lay_out_cuda(toolchain: Toolchain, compiler_packages: Path) -> None:
    """Shape PyPI's packages as one toolkit: the host's programs, and the target's headers and libraries."""
    home = f"nvidia/cu{toolchain.pins.cuda.major}"
    target = toolchain.cuda_target
    target.parent.mkdir(parents=True)
    (toolchain.target_packages / home).rename(target)
    for name in ("bin", "nvvm"):
        (compiler_packages / home / name).rename(toolchain.cuda / name)
    # The compiler's headers replace those of torch's runtime, since nvcc works only with its own.
    for header in list((compiler_packages / home / "include").iterdir()):
        shutil.rmtree(target / "include" / header.name, ignore_errors=True)
        header.replace(target / "include" / header.name)
    shutil.rmtree(compiler_packages)


def _add_usual_names(toolchain: Toolchain) -> None:
    target = toolchain.cuda_target
    link_unversioned(target / "lib")
    # nvcc looks in lib64 up to CUDA 13.1, and in lib after it.
    for name, folder in (("include", "include"), ("lib64", "lib"), ("lib", "lib")):
        (toolchain.cuda / name).symlink_to((target / folder).relative_to(toolchain.cuda))
    (target / "lib64").symlink_to("lib")


def _compile(toolchain: Toolchain, code: str, output: Path, *flags: str) -> None:
    source = output.with_suffix(".cpp")
    source.write_text(code)
    run(
        [toolchain.gnu("g++"), "-O2", "-fPIC", *flags, source.name, "-o", output.name],
        "The compiler from conda-forge does not work here",
        "Check that the cache is on a disk that allows programs to run.",
        cwd=output.parent,
    )


def make_driver_stub_source(cuda_h: Path) -> str:
    """Write C for a libcuda to link against. Every call answers CUDA_ERROR_STUB_LIBRARY, as NVIDIA's stub does."""
    names = set(re.findall(r"\bcu[A-Z]\w+", cuda_h.read_text(errors="replace")))
    names |= {name + suffix for name in names for suffix in ("_ptds", "_ptsz")}
    return "".join(f"int {name}(void) {{ return 34; }}\n" for name in sorted(names))


def _make_driver_stub(toolchain: Toolchain) -> None:
    stubs = toolchain.cuda_target / "lib/stubs"
    stubs.mkdir(exist_ok=True)
    code = 'extern "C" {\n' + make_driver_stub_source(toolchain.cuda_target / "include/cuda.h") + "}\n"
    _compile(toolchain, code, stubs / "libcuda.so.1", "-shared", "-Wl,-soname,libcuda.so.1,--as-needed")
    link_unversioned(stubs)


def _drop_builtin_rpath(toolchain: Toolchain) -> None:
    """Stop conda-forge's GCC from writing its own folder into the RPATH of all that it links."""
    for specs in toolchain.compilers.glob(f"lib/gcc/{toolchain.triple}/*/*specs"):
        text = re.sub(r"-rpath \S*?/compilers/lib", "", specs.read_text())
        specs.unlink()  # It may be a hard link into the package cache.
        specs.write_text(text)


def list_portable_link_flags(toolchain: Toolchain, folder: Path) -> list[str]:
    """Give the flags that keep a library within manylinux's libstdc++, once `make_portable_link` has run."""
    if any(pin.name == "torch" for pin in toolchain.pins.own):
        return []  # That toolchain links everything so.
    return [f"-L{folder}", str(folder / "streams.o"), "-Wl,--exclude-libs=libstdc++_new.a"]


def make_portable_link(toolchain: Toolchain, folder: Path) -> None:
    if list_portable_link_flags(toolchain, folder):
        folder.mkdir()
        link_new_symbols_statically(toolchain, folder)
        _compile(toolchain, IOSTREAM_MARKER, folder / "streams.o", "-c")


def _download(cache: Cache, toolchain: Toolchain) -> None:
    pins = toolchain.pins

    def install_compilers() -> None:
        conda.install(cache, pins.compilers, toolchain.compilers, pins.host_cpu)
        conda.install(cache, pins.target_python, toolchain.target_python, pins.target_cpu)
        _drop_builtin_rpath(toolchain)
        pypi.install_in_venv(cache, pins.build_packages, toolchain.compilers / "bin/python", toolchain.venv)

    def install_for_target() -> None:
        if pins.target_packages:
            pypi.install_in_folder(cache, pins.target_packages, pins.python, pins.target_cpu, toolchain.target_packages)

    def install_nvcc() -> None:
        if pins.cuda_compiler:
            pypi.install_in_folder(cache, pins.cuda_compiler, pins.python, pins.host_cpu, toolchain.root / "nvcc")

    large = "torch, CUDA, CMake and ninja (several GB the first time)"
    get_reporter().step(f"Installing GCC, Python and ccache from conda-forge, and {'the rest' if pins.own else large}")
    run_concurrently(install_compilers, install_for_target, install_nvcc)


def _forget_if_moved(cache: Cache, entry: str, pins: ToolchainPins) -> None:
    """A toolchain's links and scripts hold the path at which it was made."""
    with cache.locked(entry) as root:
        if cache.has(entry) and not Toolchain(root, pins).python.resolve().is_relative_to(root):
            get_reporter().step(f"The cache has moved, so {root} is made again")
            (root / COMPLETE).unlink()


def provision(cache: Cache, pins: ToolchainPins, own: Own = NOTHING_OWN) -> Toolchain:
    require_pinned(own, pins.own, pins.target_cpu)

    def fill(root: Path) -> None:
        toolchain = Toolchain(root, pins)
        _download(cache, toolchain)
        if own.torch:
            own.torch.lay_out(toolchain)
            link_new_symbols_statically(toolchain)
        if own.toolkit:
            own.toolkit.lay_out(toolchain)
        else:
            _lay_out_cuda(toolchain, root / "nvcc")
        _add_usual_names(toolchain)
        _make_driver_stub(toolchain)
        _compile(toolchain, _COMPAT + (IOSTREAM_MARKER if own.torch else ""), toolchain.compat_object, "-c")

    _forget_if_moved(cache, entry := name_toolchain_entry(pins, own), pins)
    return Toolchain(cache.ensure_checked(entry, fill, read=False), pins)
