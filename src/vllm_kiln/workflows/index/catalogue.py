"""What an index remembers. Its pages are made from this alone."""

import re
from datetime import datetime
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from pydantic import Field

from vllm_kiln.base.documents import read_text
from vllm_kiln.base.errors import refusing
from vllm_kiln.base.values import Frozen, is_unset
from vllm_kiln.records.comparison import Comparison

CATALOGUE = "kiln-index.json"
FILES = "files"
# In the address of wheels that are stored elsewhere, this stands for each one's folder.
HASH = "{hash}"


def name_folder(sha256: str) -> str:
    """Name it by content, so that no URL ever gives other bytes."""
    return f"{FILES}/{sha256[:16]}"


class FamilyFacts(Frozen):
    title: str
    status: str
    kernels: int
    refused: str | None


class WheelFacts(Frozen):
    """This is what the pages say about one wheel."""

    version: str
    size: int
    requires_python: str | None
    metadata_sha256: str
    title: str
    gpu: str
    cpu: str
    driver_cuda: str
    torch_index: str | None
    vllm: str
    commit: str = Field("", exclude_if=is_unset)
    # The hash of what was compiled, or of the wheel that was retargeted.
    source: str
    toolchain: dict[str, str]
    patches: dict[str, str]
    families: dict[str, FamilyFacts]
    features: dict[str, str]
    # The models that started in a rehearsal.
    started: tuple[str, ...] = Field((), exclude_if=is_unset)
    comparison: Comparison | None = Field(None, exclude_if=is_unset)


class Change(Frozen):
    what: str
    before: str
    after: str


class Build(Frozen):
    profile: str
    sha256: str
    built_as: str
    # With a build tag, if another wheel had the name first.
    name: str
    published: datetime
    # None for a profile's first build.
    changes: tuple[Change, ...] | None = None
    # Of a commit or a pre-release, and not of a release.
    nightly: bool = Field(False, exclude_if=is_unset)

    @property
    def partial(self) -> str:
        """This is the end of its version, if it is for some models only."""
        match = re.search(r"(\.partial(\.k[0-9a-f]+)?)-", self.built_as)
        return match[1] if match else ""

    @property
    def index(self) -> str:
        """Installers take the highest version of an index, which a nightly or a partial wheel would be."""
        return self.profile + ("/nightly" if self.nightly else "") + ("/partial" if self.partial else "")

    @property
    def folder(self) -> str:
        return name_folder(self.sha256)


class IndexCatalogue(Frozen):
    format: Literal[1] = 1
    base_url: str | None = None
    # Where the folders of `files` are served, if not beside the pages. They then need not stay at hand.
    wheel_url: str | None = Field(None, exclude_if=is_unset)
    # Every wheel ever published, oldest first: a name is never given twice, and an old wheel never counts as new.
    history: tuple[Build, ...] = ()
    # Both by hash: the wheels on the pages, and when each of those that await deletion left them.
    listed: dict[str, WheelFacts] = Field(default_factory=dict)
    leaving: dict[str, datetime] = Field(default_factory=dict)

    def locate(self, build: Build, name: str, top: str = "") -> str:
        """Give the link to one of a build's files, from a page that reaches the index's folder by `top`."""
        folder = self.wheel_url.replace(HASH, Path(build.folder).name) if self.wheel_url else top + build.folder
        return f"{folder}/{quote(name)}"

    def group_by_profile(self) -> dict[str, list[tuple[Build, WheelFacts]]]:
        """Group the listed builds: whole, then released, then newest first. A profile with none keeps its pages."""
        listed = (build for build in reversed(self.history) if build.sha256 in self.listed)
        ordered = sorted(listed, key=lambda build: (bool(build.partial), build.nightly))
        builds = [(build, self.listed[build.sha256]) for build in ordered]
        names = sorted({build.profile for build in self.history})
        return {name: [(build, facts) for build, facts in builds if build.profile == name] for name in names}


def read_catalogue(out: Path) -> IndexCatalogue:
    message = f"{out / CATALOGUE} is damaged or from a newer vllm-kiln."
    with refusing(ValueError, message, "Upgrade vllm-kiln, or choose another --out."):
        return IndexCatalogue.model_validate_json(read_text(out / CATALOGUE))
