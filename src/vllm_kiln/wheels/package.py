"""A release of a Python package, pinned by the hashes of its wheels."""

from vllm_kiln.base.values import Frozen


class PythonPackage(Frozen):
    name: str
    version: str
    sha256: tuple[str, ...]

    def format_requirement(self) -> str:
        return " ".join([f"{self.name}=={self.version}", *(f"--hash=sha256:{digest}" for digest in self.sha256)])


Pins = tuple[PythonPackage, ...]
