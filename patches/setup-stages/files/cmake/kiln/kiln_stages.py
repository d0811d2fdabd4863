"""Takes the place of setuptools' `setup` in vLLM's setup.py, which then either configures or compiles."""

import os

import setuptools
from setuptools.command.build_ext import build_ext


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
            if prebuilt := os.environ.get("KILN_PREBUILT"):
                self.copy_tree(prebuilt, self.build_lib)
            elif planned:
                # Not upstream's run(), which also copies externals about for editable installs.
                build_ext.run(self)
            else:
                self.configure(self.extensions[0])

    if planned:
        ext_modules = [ext for ext in ext_modules if ext.name.rpartition(".")[2] in planned]
    setuptools.setup(ext_modules=ext_modules, cmdclass={"build_ext": StagedBuild}, **arguments)
