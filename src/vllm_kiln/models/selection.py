"""Which of a profile's quantisation families a partial build leaves out."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from vllm_kiln.base.errors import InputError, suggest_closest
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.policy.families import Family

# Ada has CUTLASS kernels for other FP8, and runs this kind through Marlin.
_BLOCKWISE_FP8_SINCE = Minor(9, 0)


@dataclass(frozen=True)
class Needs:
    """This is what one model computes with."""

    formats: frozenset[str]
    experts: bool
    # Its FP8 has a scale for each block.
    blockwise: bool = False
    # It may call anything.
    unsure: bool = False


def _list_optional(profile: Profile) -> list[Family]:
    return [family for family in profile.list_needed(None) if family.formats]


def _choose_for_one_gpu(profile: Profile, needs: Needs) -> set[str]:
    usable = [family for family in _list_optional(profile) if needs.experts or not family.experts_only]
    unserved = needs.formats - {name for family in usable if not family.experts_only for name in family.formats}
    if needs.blockwise and profile.gpu.capability < _BLOCKWISE_FP8_SINCE:
        unserved |= {"fp8"}
    fallbacks = {family.name for family in usable if unserved.intersection(family.fallback_formats)}
    return fallbacks | {family.name for family in usable if needs.formats.intersection(family.formats)}


def _choose_for_needs(profile: Profile, needs: Needs) -> set[str]:
    if needs.unsure:
        return {family.name for family in _list_optional(profile)}
    # One GPU's own kernels for a format are no use to the other, which needs the fallback.
    return set().union(*(_choose_for_one_gpu(member, needs) for member in profile.members))


def _choose_by_name(profile: Profile, word: str) -> set[str]:
    formats = sorted({name for family in profile.catalogue.family for name in family.formats})
    if word in formats:
        return _choose_for_needs(profile, Needs(frozenset([word]), experts=True, blockwise=word == "fp8"))
    if word in (*profile.families, "none"):
        return {word}
    choices = [*(family.name for family in _list_optional(profile)), *formats]
    raise InputError(
        f"--families: {profile.name} has no family or format '{word}'.",
        f"{suggest_closest(word, choices)}Choose from {', '.join(dict.fromkeys(choices))}, or none.",
    )


def find_unused_families(profile: Profile, names: Collection[str], models: Iterable[Needs]) -> tuple[str, ...]:
    """Find the quantisation families that are neither named, by family or by format, nor used by one of the models."""
    words = [word.strip().lower().replace("-", "_") for name in names for word in name.split(",") if word.strip()]
    if names and not words:
        raise InputError("--families is empty.", "Name the families to build, or write --families none.")
    kept = {name for word in words for name in _choose_by_name(profile, word)}
    kept |= {name for needs in models for name in _choose_for_needs(profile, needs)}
    return tuple(family.name for family in _list_optional(profile) if kept.isdisjoint((family.name, *family.kept_with)))
