"""The pages of an index: PEP 503 and 691 for installers, and a front page for people."""

import json
import shlex
from collections.abc import Iterator, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from vllm_kiln.policy.known import unmangle
from vllm_kiln.workflows.index.catalogue import Build, IndexCatalogue, WheelFacts
from vllm_kiln.workflows.index.changes import format_megabytes

_API = {"api-version": "1.1"}
# Without --base-url, the front page puts its own address here once a browser has loaded it.
_OWN_ADDRESS = "URL_OF_THIS_PAGE/"
_templates = Environment(
    loader=PackageLoader("vllm_kiln.workflows.index"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_templates.filters |= {"megabytes": format_megabytes, "plain_name": unmangle}


def make_index_url(base_url: str, profile: str) -> str:
    return f"{base_url}simple/{profile}/"


def make_install_lines(url: str, version: str) -> dict[str, str]:
    """Pin the local version that only our index has, since pip takes the highest version of all its indexes."""
    pin = f"vllm=={version}"
    return {
        # Or uv would trust the page in its cache, and keep an earlier build of the same version.
        "uv": shlex.join(["uv", "pip", "install", "--reinstall-package", "vllm", "--index", url, pin]),
        "pip": shlex.join(["pip", "install", "--extra-index-url", url, pin]),
    }


def _describe_file(catalogue: IndexCatalogue, build: Build, facts: WheelFacts) -> dict[str, object]:
    return {
        "filename": build.name,
        "url": catalogue.locate(build, build.name, "../" * (3 + build.index.count("/"))),
        "hashes": {"sha256": build.sha256},
        "requires-python": facts.requires_python,
        # Not under PEP 658's first name too: in JSON, that one crashes some releases of pip (PEP 714).
        "core-metadata": {"sha256": facts.metadata_sha256},
        "size": facts.size,
        "upload-time": f"{build.published:%Y-%m-%dT%H:%M:%SZ}",
        # PEP 700 leaves the keys that start with an underscore to each index.
        "_commit": facts.commit or None,
    }


def _render_installer_pages(
    catalogue: IndexCatalogue, profile: str, builds: Sequence[tuple[Build, WheelFacts]]
) -> Iterator[tuple[str, str]]:
    folder = make_index_url("", profile)
    files = [_describe_file(catalogue, *build) for build in builds]
    versions = list(dict.fromkeys(facts.version for _, facts in builds))
    project = {"meta": _API, "name": "vllm", "versions": versions, "files": files}
    yield f"{folder}vllm/index.html", _templates.get_template("project.html").render(project)
    yield f"{folder}vllm/index.json", json.dumps(project, indent=1) + "\n"
    yield f"{folder}index.html", _templates.get_template("root.html").render(meta=_API, profile=profile)
    yield f"{folder}index.json", json.dumps({"meta": _API, "projects": [{"name": "vllm"}]}) + "\n"


def render_pages(catalogue: IndexCatalogue) -> Iterator[tuple[str, str]]:
    """Give each path and its text. A page comes after those that it links to."""
    every = catalogue.group_by_profile()
    for index in sorted({*every, *(build.index for build in catalogue.history)}):
        listed = (entry for builds in every.values() for entry in builds)
        yield from _render_installer_pages(catalogue, index, [entry for entry in listed if entry[0].index == index])
    profiles = {name: builds for name, builds in every.items() if builds}
    newest = {name: builds[0][1] for name, builds in profiles.items()}
    front = _templates.get_template("front.html").render(
        profiles=profiles,
        newest=newest,
        families={name: family.title for facts in newest.values() for name, family in facts.families.items()},
        base_url=catalogue.base_url or _OWN_ADDRESS,
        own_address=None if catalogue.base_url else _OWN_ADDRESS,
        locate=catalogue.locate,
        index_url=make_index_url,
        install_lines=make_install_lines,
    )
    yield "index.html", front
