"""Takes the place of setuptools' `setup` in vLLM's setup.py, which then configures, compiles or packages."""

import hashlib
import os
import sys
from pathlib import Path

import setuptools
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

# A folder, given only for packaging. Its files.txt names what vllm-kiln packs itself, and cmake.txt is for the answer.
PACKAGING = os.environ.get("KILN_PACKAGING")
VERSION = os.environ.get("VLLM_VERSION_OVERRIDE")
AT_START = dict(os.environ)


class CMakeReached(BaseException):
    pass


def hash_cmake_command(configure):
    """Let `configure` go as far as starting CMake, and hash its arguments and the variables that were set for it."""
    listening = True

    def stop_at_cmake(event, details):
        if listening and event == "subprocess.Popen":
            program, arguments, _, variables = details
            if Path(program).name == "cmake" and "--version" not in arguments:
                added = dict(variables or os.environ).items() - AT_START.items()
                raise CMakeReached(list(map(str, arguments)), sorted(pair for pair in added if pair[1] != VERSION))

    sys.addaudithook(stop_at_cmake)
    try:
        configure()
    except CMakeReached as reached:
        return hashlib.sha256(repr(reached.args).encode()).hexdigest()
    finally:
        listening = False
    # CMake was started in some other way, so this must never pass for the last run's command.
    return os.urandom(32).hex()


class Remainder(build_py):
    """This leaves out the source's own files, which would be copied and compressed only to be unpacked again."""

    skipped = frozenset(os.fsdecode(Path(PACKAGING, "files.txt").read_bytes()).split("\0") if PACKAGING else ())

    def find_package_modules(self, package, folder):
        modules = super().find_package_modules(package, folder)
        return [module for module in modules if os.path.normpath(module[-1]) not in self.skipped]

    def find_data_files(self, package, folder):
        return [file for file in super().find_data_files(package, folder) if os.path.normpath(file) not in self.skipped]


def remove_bytecode():
    """Make a later import of the source's modules open the modules themselves, where vllm-kiln sees it."""
    for module in list(sys.modules.values()):
        cached = getattr(module, "__dict__", {}).get("__cached__")
        if cached and Path(cached).absolute().is_relative_to(Path.cwd()):
            Path(cached).unlink(missing_ok=True)


def setup(*, ext_modules, cmdclass, rust_extensions=(), **arguments):
    planned = os.environ.get("KILN_TARGETS", "").split()

    class StagedBuild(cmdclass["build_ext"]):
        def finalize_options(self):
            super().finalize_options()
            self.build_temp = os.environ["KILN_BUILD_DIR"]

        def configure(self, ext):
            if not planned:
                super().configure(ext)

        def run(self):
            if PACKAGING:
                Path(PACKAGING, "cmake.txt").write_text(hash_cmake_command(lambda: self.configure(self.extensions[0])))
                return
            # The libraries serve every version of the same sources, so they must not learn this one.
            for name in [name for name, value in os.environ.items() if value == VERSION]:
                del os.environ[name]
            if planned:
                # Not upstream's run(), which also copies externals about for editable installs.
                build_ext.run(self)
            else:
                self.configure(self.extensions[0])

    if planned:
        ext_modules = [ext for ext in ext_modules if ext.name.rpartition(".")[2] in planned]
    remove_bytecode()
    setuptools.setup(ext_modules=ext_modules, cmdclass={"build_ext": StagedBuild, "build_py": Remainder}, **arguments)
