"""`clean`."""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vllm_kiln.base.errors import InputError, suggest_choices
from vllm_kiln.base.files import GIB
from vllm_kiln.base.findings import sample
from vllm_kiln.cache.kinds import KINDS
from vllm_kiln.cache.ownership import SUBFOLDER
from vllm_kiln.cache.prune import Entry, count_disk_bytes, count_freed_bytes, find_in_use, remove, survey
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.options import CacheDir, Json
from vllm_kiln.cli.output import print_json, print_table, say

_DAY_SECONDS = 86_400


def _format_size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / (1 << 20):.1f} MiB"


def _parse_kinds(words: Sequence[str]) -> set[str]:
    kinds = {word.lower().removesuffix("/") for word in words}
    for kind in sorted(kinds - KINDS.keys()):
        raise InputError(f"The cache has no kind '{kind}'.", suggest_choices(kind, KINDS))
    return kinds


def _sum_by_kind(entries: Sequence[Entry]) -> dict[str, dict[str, int]]:
    grouped = {kind: [entry for entry in entries if entry.kind == kind] for kind in KINDS}
    return {
        kind: {"entries": len(group), "bytes": count_disk_bytes(group), "frees": count_freed_bytes(group)}
        for kind, group in grouped.items()
        if group
    }


def _show(root: Path, entries: Sequence[Entry], others: Sequence[Path]) -> None:
    if entries:
        rows = (
            (kind, str(sums["entries"]), _format_size(sums["bytes"]), _format_size(sums["frees"]), KINDS[kind])
            for kind, sums in _sum_by_kind(entries).items()
        )
        print_table(("Kind", "Entries", "On disk", "Frees alone", "Holds"), rows)
    say(
        f"The cache in {root} takes {_format_size(count_disk_bytes(entries))}, with each hard-linked file counted once."
    )
    if others:
        names = (f"{path.relative_to(root)}{' (a link)' if path.is_symlink() else ''}" for path in others)
        say(f"Not counted and never removed: {', '.join(sample(names, 10))}.")


def clean(
    kinds: Annotated[list[str] | None, Argument(help=f"Remove these: {', '.join(KINDS)}.")] = None,
    older_than: Annotated[
        int | None, Option(min=0, max=36_500, metavar="DAYS", help="Remove what has not been used for this long.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Remove every kind.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would go, and remove nothing.")] = False,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Show what the cache holds, and remove parts of it when asked."""
    named = _parse_kinds(kinds or ())
    if named and everything:
        raise InputError("--all and a list of kinds were both given.", "Give one or the other.")
    asked = bool(named) or everything or older_than is not None
    root = Cache.at(cache_dir).root
    entries, others = survey(root)
    if root.name == SUBFOLDER and not root.exists() and root.parent.is_dir():
        root = root.parent  # The user's own folder, with no cache in it yet.
        others = sorted(root.iterdir())
    chosen = [entry for entry in entries if asked and entry.kind in (named or KINDS)]
    if older_than:
        chosen = [entry for entry in chosen if time.time() - entry.used > older_than * _DAY_SECONDS]
    kept = find_in_use(root, chosen)
    going = [entry for entry in chosen if entry.path not in kept]
    if going and not dry_run:
        remove(going)
    if json:
        held = {"cache": root, "bytes": count_disk_bytes(entries), "kinds": _sum_by_kind(entries), "left_alone": others}
        removal = {"dry_run": dry_run, "removed": [entry.path for entry in going], "freed": count_freed_bytes(going)}
        print_json({"ok": True, **held, **removal, "in_use": {str(path): reason for path, reason in kept.items()}})
        return
    _show(root, entries, others)
    if not asked:
        say("To remove some of it, name kinds, or pass --older-than DAYS or --all.")
        return
    for kind in _sum_by_kind(going):
        names = [entry.path.name for entry in going if entry.kind == kind]
        shown = sample(names, 5 if kind == "cubins" else len(names))  # Those are named by hash, and come in hundreds.
        say(", ".join(shown), label=f"{'would remove' if dry_run else 'removed'} from {kind}")
    reasons = Counter((entry.kind, kept[entry.path]) for entry in chosen if entry.path in kept)
    for (kind, reason), count in reasons.items():
        say(f"{count} in {kind}, since {reason}", label="kept")
    say(f"{'That would free' if dry_run else 'Freed'} {_format_size(count_freed_bytes(going))}.")
