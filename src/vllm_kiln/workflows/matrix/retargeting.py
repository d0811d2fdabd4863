"""A cell that compiles nothing: an official wheel, made native as `retarget` does."""

from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.base.files import hash_text
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.gpu import choose_driver
from vllm_kiln.models.fit import choose_left_out
from vllm_kiln.models.hub import read_models
from vllm_kiln.pipeline.finish.stage import Published
from vllm_kiln.pipeline.request import Request
from vllm_kiln.pipeline.retarget import retarget_wheel
from vllm_kiln.records.code import hash_code
from vllm_kiln.records.lock import Pinned
from vllm_kiln.wheels.archive import open_wheel, read_headers


@dataclass(frozen=True)
class Retarget:
    request: Request
    wheel: Path
    pin: Pinned
    version: str
    requires_python: str

    def digest(self) -> str:
        """Give the same text for two cells that would end in the same wheel."""
        profile = self.request.profile
        left_out, _ = choose_left_out(read_models(self.request.for_model), profile, self.version)
        return hash_text(repr((hash_code(), profile.digest(), self.pin, left_out.names)))

    def run(self, cache: Cache, out: Path) -> Published:
        request = self.request
        setting = (request.profile, choose_driver(request.profile), request.measure_capacity())
        return retarget_wheel(self.wheel, *setting, cache, out, rehearse=request.rehearse, for_model=request.for_model)


def prepare_retarget(request: Request, wheel: Path) -> Retarget:
    with open_wheel(wheel) as archive:
        headers = read_headers(archive, "METADATA")
    version = str(headers["Version"]).partition("+")[0]
    return Retarget(request, wheel, Pinned.of(wheel), version, str(headers.get("Requires-Python", "")))
