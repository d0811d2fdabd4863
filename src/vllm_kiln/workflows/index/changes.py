"""What differs between two builds of a profile."""

from vllm_kiln.workflows.index.catalogue import Change, WheelFacts


def format_megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _describe(facts: WheelFacts) -> dict[str, str]:
    return {
        "vLLM": facts.vllm,
        **({"commit": facts.commit[:12]} if facts.commit else {}),
        "source": facts.source[:12],
        "size": format_megabytes(facts.size),
        "driver CUDA": facts.driver_cuda,
        **{f"family {name}": f"{row.status}, {row.kernels:,} kernels" for name, row in facts.families.items()},
        **facts.toolchain,
        **{f"patch {name}": digest[:8] for name, digest in facts.patches.items()},
    }


def list_changes(before: WheelFacts, after: WheelFacts) -> tuple[Change, ...]:
    old, new = map(_describe, (before, after))
    # Another release or commit has another source, which is no news.
    implied = {"source"} if (before.vllm, before.commit) != (after.vllm, after.commit) else set()
    return tuple(
        Change(what=what, before=old.get(what, "none"), after=new.get(what, "none"))
        for what in new | old
        if old.get(what) != new.get(what) and what not in implied
    )
