"""FlashInfer's modules that a serve line is likely to need, for the estimate that comes before its rehearsal."""

from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.models.config import CONFIG, asks_for_fp8_kv_cache, find_needs, find_value
from vllm_kiln.models.fit import find_needed_families
from vllm_kiln.workflows.setup.line import ServeLine

# From here on vLLM prefers FlashInfer's kernels for more of a model.
_BLACKWELL = Minor(10, 0)


def _may_choose_flashinfer(line: ServeLine, option: str) -> bool:
    backend = line.options.get(option).lower()
    return backend in ("", "auto") or backend.startswith("flashinfer")


def _has_fp8_kv_cache(line: ServeLine) -> bool:
    given = line.options.get("kv-cache-dtype")
    return asks_for_fp8_kv_cache(line.model.files) if given in ("", "auto") else given.startswith("fp8")


def _expect_attention(line: ServeLine, is_blackwell: bool) -> dict[str, int]:
    config = line.model.files[CONFIG]
    if find_value(config, "index_topk"):
        return {"sparse_mla": 14}
    modules = {"gdn": 12} if is_blackwell and find_value(config, "linear_num_value_heads") else {}
    if not _may_choose_flashinfer(line, "attention-backend"):
        return modules
    if is_blackwell and config.get("model_type") == "gpt_oss":
        # One of each for its sliding window, and one for its full attention.
        return {"batch_prefill": 20, "xqa": 6}
    is_asked_for = line.options.get("attention-backend").lower() == "flashinfer" or _has_fp8_kv_cache(line)
    return modules | ({"batch_prefill": 10, "xqa": 3} if is_asked_for else {})


def expect_modules(line: ServeLine, profile: Profile) -> dict[str, int]:
    """Give the number of units of each, by the start of its name, as rehearsals for an RTX 5090 found them."""
    files, name = line.model.files, line.model.name
    needs = find_needs(files, name)
    families = find_needed_families(files, name, profile, in_doubt=False)
    is_blackwell = any(gpu.capability >= _BLACKWELL for gpu in profile.gpus)
    modules = {"sampling": 3}
    if _may_choose_flashinfer(line, "linear-backend"):
        if any(family.startswith("nvfp4_") for family in families):
            modules["fp4_gemm"] = 17
        if is_blackwell and "fp8" in needs.formats and not needs.blockwise:
            modules["gemm"] = 31
    has_plain_experts = is_blackwell and needs.experts and not needs.formats
    has_fp4_experts = any(family.startswith("fp4_moe_") for family in families)
    if (has_plain_experts or has_fp4_experts) and _may_choose_flashinfer(line, "moe-backend"):
        modules |= {"fused_moe": 96, "trtllm_utils": 5}
    return modules | _expect_attention(line, is_blackwell)
