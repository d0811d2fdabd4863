"""What differs between two builds of a profile."""

from vllm_kiln.workflows.index.catalogue import Change, WheelFacts


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _lines(facts: WheelFacts) -> dict[str, str]:
    return {
        "vLLM": facts.vllm,
        "source": facts.source[:12],
        "size": megabytes(facts.size),
        "driver CUDA": facts.driver_cuda,
        **{f"family {name}": f"{it.status}, {it.kernels:,} kernels" for name, it in facts.families.items()},
        **facts.toolchain,
        **{f"patch {name}": digest[:8] for name, digest in facts.patches.items()},
    }


def changes(before: WheelFacts, after: WheelFacts) -> tuple[Change, ...]:
    old, new = _lines(before), _lines(after)
    # Another release has another source, which is no news.
    implied = {"source"} if before.vllm != after.vllm else set()
    return tuple(
        Change(what=what, before=old.get(what, "none"), after=new.get(what, "none"))
        for what in new | old
        if old.get(what) != new.get(what) and what not in implied
    )
