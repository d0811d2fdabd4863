"""Applying a patch to a private copy of vLLM. It is applied in its place, already present, or an error."""

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Literal

from vllm_kiln.base.errors import BuildError, InputError
from vllm_kiln.base.files import has_pattern
from vllm_kiln.sources.compiled import is_compiled_input
from vllm_kiln.sources.hunks import Hunk, read_hunks
from vllm_kiln.sources.patches import Patch, list_touched_paths, require_diff, run_git_apply
from vllm_kiln.sources.vllm import PACKAGE, Source


def _measure_offset(patch: Patch, tree: Path, *options: str) -> int | None:
    """Count how far from their stated lines the hunks fit, if they do."""
    result = run_git_apply(patch, "--check", "--verbose", *options, tree=tree)
    return None if result.returncode else sum(map(int, re.findall(r"\(offset -?(\d+) lines?\)", result.stderr)))


def _read_files(patch: Patch, tree: Path) -> list[bytes]:
    return [file.read_bytes() for name in list_touched_paths(patch) if (file := tree / name).is_file()]


def _is_under_its_heading(hunk: Hunk, text: bytes) -> bool:
    for result in re.finditer(rb"(?m)^" + re.escape(b"\n".join(hunk.after)), text):
        headings = re.findall(rb"(?m)^[A-Za-z_$].*", text[: result.start()])
        if headings and headings[-1].startswith(hunk.heading):
            return True
    return False


def _is_present(patch: Patch, tree: Path) -> bool:
    """Say whether the patch is applied. Its result can also stand elsewhere in the file, so where it fits counts."""
    if patch.anchored:
        return _measure_offset(patch, tree, "--unidiff-zero", "--reverse") is not None
    if (backwards := _measure_offset(patch, tree, "--reverse")) is None:
        return False
    if backwards:
        texts = _read_files(patch, tree)
        # A heading that the file does not have is of another version, or another kind of diff, and says nothing.
        headed = (hunk for hunk in read_hunks(patch.content) if any(b"\n" + hunk.heading in text for text in texts))
        if not all(any(_is_under_its_heading(hunk, text) for text in texts) for hunk in headed if hunk.heading):
            return False
    if (forwards := _measure_offset(patch, tree)) is None:
        return True
    if 0 < backwards < forwards:
        raise InputError(
            f"The patch '{patch.name}' fits {forwards} lines from its place, and its result stands {backwards} lines "
            "from it, so it may or may not be present already.",
            "Write it again against this very source, or with more context: `git diff -U10`.",
        )
    return backwards < forwards


def _require_context(patch: Patch, tree: Path) -> None:
    """Refuse a hunk with no context. git puts it at the end of the file, which is right only for a whole file."""
    whole_files = {tuple(text.removesuffix(b"\n").split(b"\n")) if text else () for text in _read_files(patch, tree)}
    lines = patch.content.split(b"\n")
    for hunk in read_hunks(patch.content):
        adds_or_removes_file = re.match(rb"@@ (-0,0 |.* \+0,0 @@)", lines[hunk.line - 1]) and any(
            re.match(rb"(---|\+\+\+) (/dev/null|.*\t19(69|70)-)", line) for line in lines[hunk.line - 3 : hunk.line - 1]
        )
        is_all_new = not hunk.before and not any(whole_files)
        if not (hunk.has_context or adds_or_removes_file or is_all_new or whole_files & {hunk.before, hunk.after}):
            raise InputError(
                f"The patch '{patch.name}' has a hunk with no context, which fixes no place, at line {hunk.line}.",
                "Write it again with `git diff`, without -U0.",
            )
        if not hunk.has_context:
            whole_files.add(hunk.after)  # A later commit of a series finds the file so.


def _require_lf(patch: Patch, tree: Path) -> None:
    for name in sorted(list_touched_paths(patch)):
        if has_pattern(tree / name, r"\r\n|\A\xef\xbb\xbf"):
            raise InputError(
                f"The patch '{patch.name}' cannot change {name}, which was saved with CRLF line endings or a BOM.",
                "Save that file with LF and no BOM, or check the source out with core.autocrlf=false.",
            )


def apply_patch(patch: Patch, tree: Path, vllm: str) -> Literal["applied", "already present"]:
    if not patch.anchored:
        _require_context(patch, tree)
    if _is_present(patch, tree):
        return "already present"
    result = run_git_apply(patch, *(["--unidiff-zero"] if patch.anchored else []), tree=tree)
    if result.returncode:
        require_diff(patch)
        _require_lf(patch, tree)
        raise BuildError(
            f"The patch '{patch.name}' does not fit vLLM {vllm}:\n{result.stderr.strip()}",
            "Update the patch for this version, or choose another release with --vllm.",
        )
    return "applied"


def _place_patch(patch: Patch, exists: Callable[[str], bool]) -> Patch:
    """Find where its paths start. A diff that was made in an installed vLLM has them from another folder."""
    paths = [PurePosixPath(path) for path in sorted(list_touched_paths(patch))]
    if not paths or any(exists(str(path)) for path in paths):
        return patch
    if all(PACKAGE in path.parts[1:-1] and not exists(path.parts[0]) for path in paths):
        above = paths[0].parts[:-1]
        depth = max(place for place, part in enumerate(above) if part == PACKAGE)
        if len({path.parts[: depth + 1] for path in paths}) == 1:
            return replace(patch, placement=(f"-p{depth + 1}",))
    below = replace(patch, placement=(f"--directory={PACKAGE}",))
    if any(exists(f"{PACKAGE}/{path}") for path in paths):
        return below
    # It only adds files, so their folders have to tell.
    folders = {path.parts[0] for path in paths if path.parent.parts}
    at_top = any(map(exists, folders))
    in_package = any(exists(f"{PACKAGE}/{folder}") for folder in folders)
    if in_package and not at_top:
        return below
    if (at_top and not in_package) or all(path.suffix == ".md" or str(path).startswith(".") for path in paths):
        return patch
    raise InputError(
        f"The patch '{patch.name}' only adds files outside the package, such as {paths[0]}, which no wheel gets.",
        f"Give its paths from the top of the source, such as b/{PACKAGE}/{paths[0]}.",
    )


def _find_edits(patch: Patch, source: Source) -> dict[str, bytes | None]:
    """Apply it to a copy of only the files that it touches, and give those that it changes."""
    names = list_touched_paths(patch)
    if outside := sorted(name for name in names if name.startswith("/") or ".." in PurePosixPath(name).parts):
        raise InputError(f"The patch '{patch.name}' names {outside[0]}, outside the source.", "Correct that path.")
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        tree.mkdir()
        for name in names:
            if (content := source.content(name)) is not None:
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).write_bytes(content)
        apply_patch(patch, tree, source.version)
        links = {name for name in names if (tree / name).is_symlink()}
        if used := sorted(name for name in links if name.startswith(f"{PACKAGE}/") or is_compiled_input(name)):
            raise InputError(
                f"The patch '{patch.name}' makes {used[0]} a link, which a wheel cannot hold.",
                "Put the file itself in the patch, or apply the patch to a checkout and give that to --vllm.",
            )
        after = {name: (tree / name).read_bytes() if (tree / name).is_file() else None for name in names - links}
    return {name: content for name, content in after.items() if content != source.content(name)}


def patch_source(source: Source, patches: Sequence[Patch]) -> tuple[Source, list[Patch]]:
    """Give the source as the user's patches leave it, and every patch as it is to be applied to the work folder."""
    placed = []
    for patch in patches:
        placed.append(_place_patch(patch, source.has))
        source = replace(source, edits={**source.edits, **_find_edits(placed[-1], source)})
    return source, placed
