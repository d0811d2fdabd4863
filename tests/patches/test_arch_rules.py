"""The rules that choose each source's archs."""

import pytest
from rules import make_flags, run_rules

UNIT = "csrc/unit.cu"
C2X = "csrc/scaled_mm_c2x.cu"


@pytest.mark.parametrize(
    ("patch", "profile", "given", "chosen"),
    [
        ("exact-arch", "spark", "sm_120", "sm_121"),
        ("exact-arch", "orin", "sm_80 sm_86 sm_87", "sm_87"),
        ("exact-arch", "ampere", "sm_89", "sm_89"),
        ("exact-arch", "spark", "sm_120f", "sm_120f"),
        ("exact-arch", "spark", "sm_90", "sm_90"),
        ("exact-arch", "ampere", "sm_80 compute_80", "sm_80 compute_80"),
        ("marlin-native", "thor", "sm_80 compute_80", "sm_110"),
        ("marlin-native", "spark", "compute_90", "sm_121"),
        ("marlin-native", "thor", "sm_120 compute_120", "sm_120 compute_120"),
        ("marlin-native", "thor", "sm_90a compute_90a", "sm_90a compute_90a"),
        ("marlin-native", "thor", "sm_80", "sm_80"),
        ("no-foreign-images", "thor", "sm_100f sm_110f sm_120", "sm_110f"),
        ("no-foreign-images", "spark", "sm_120a sm_121a", "sm_121a"),
        ("no-foreign-images", "spark", "sm_120f compute_120f", "sm_120f"),
        ("no-foreign-images", "ampere", "sm_80 sm_89", "sm_80"),
        ("no-foreign-images", "spark", "sm_90a", "sm_90a"),
    ],
)
def test_a_rule_alone_chooses_these_archs_and_says_whether_it_changed_them(tmp_path, patch, profile, given, chosen):
    outcome = run_rules(tmp_path, profile, {UNIT: given}, only=patch)
    assert (outcome.codes, outcome.changed) == ({UNIT: chosen}, {patch} if chosen != given else set())


def test_portable_and_rounded_code_becomes_native_however_its_flags_are_spelled(tmp_path):
    chosen = {
        "-gencode=arch=compute_80,code=compute_80": "sm_121",
        "--generate-code=arch=compute_90,code=[sm_90,compute_90]": "sm_121",
        "$<$<COMPILE_LANGUAGE:CUDA>:-gencode;arch=compute_120,code=sm_120>": "sm_121",
        "SHELL:-gencode arch=compute_120,code=sm_120": "sm_121",
        "-gencode;arch=compute_120f,code=sm_120f;-gencode;arch=compute_120f,code=compute_120f": "sm_120f",
        "-gencode=arch=compute_90a,code=sm_90a;--use_fast_math;-gencode=arch=compute_121a,code=sm_121a": "sm_121a",
    }
    units = {f"csrc/new{number}.cu": flags for number, flags in enumerate(chosen)}
    properties = run_rules(tmp_path, "spark", units).properties
    for unit, flags in units.items():
        kept = ["--use_fast_math"] if "fast_math" in flags else []
        assert properties[unit]["COMPILE_OPTIONS"] == [*kept, make_flags(chosen[flags])]


@pytest.mark.parametrize(
    ("archs", "codes"), [("80", "sm_80 compute_80"), ("80-real 90a-virtual", "sm_80 compute_90a"), ("OFF", "")]
)
def test_the_archs_of_a_target_in_any_folder_move_to_its_sources(tmp_path, archs, codes):
    lists = f"extension(_new_C new.cu)\nset_property(TARGET _new_C PROPERTY CUDA_ARCHITECTURES {archs})\n"
    files = {"sub/CMakeLists.txt": lists, "sub/new.cu": ""}
    outcome = run_rules(tmp_path, "spark", {UNIT: ""}, "add_subdirectory(sub)", files, only="cmake-hooks")
    assert (outcome.codes["sub/new.cu"], outcome.properties["_new_C"]["CUDA_ARCHITECTURES"]) == (codes, ["OFF"])


def test_code_for_another_gpu_alone_is_never_retargeted(tmp_path):
    units = {"csrc/hopper.cu": "sm_90a", "csrc/with_ptx.cu": "sm_90a compute_90a", "csrc/rtx.cu": "sm_120a"}
    assert run_rules(tmp_path, "spark", units).codes == units


@pytest.mark.parametrize(("vllm", "codes"), [("0.26.0", "sm_90a"), ("0.36.0", "")])
def test_machetes_entry_point_is_given_hoppers_arch_and_no_other_source_is(tmp_path, vllm, codes):
    entry = "csrc/quantization/machete/machete_pytorch.cu"
    assert run_rules(tmp_path, "hopper", {entry: "", UNIT: ""}, vllm=vllm).codes == {entry: codes, UNIT: ""}


@pytest.mark.parametrize(
    ("profile", "switch", "stays"),
    [
        ("spark", "ENABLE_SCALED_MM_C2X=1", False),
        ("spark", "OLD_GEMMS=1", True),
        ("orin", "ENABLE_SCALED_MM_C2X=1", True),
    ],
)
def test_c2x_goes_only_with_the_switch_that_makes_the_host_call_it(tmp_path, profile, switch, stays):
    more = f"target_compile_definitions(_C PRIVATE {switch})"
    outcome = run_rules(tmp_path, profile, {UNIT: "", C2X: "sm_80 compute_80"}, more)
    assert (C2X in outcome.codes, switch in outcome.properties["_C"]["COMPILE_DEFINITIONS"]) == (stays, stays)


def test_flash_attention_2_from_source_gets_the_profiles_archs(tmp_path):
    more = "extension(_vllm_fa2_C fa2.cu)\nset_property(TARGET _vllm_fa2_C PROPERTY CUDA_ARCHITECTURES 90)"
    outcome = run_rules(tmp_path, "ampere", {UNIT: "sm_90"}, more, {"fa2.cu": ""}, when=["externals-compiled"])
    assert outcome.codes == {UNIT: "sm_90", "fa2.cu": "sm_86"}


def test_a_source_gets_the_arch_set_that_is_named_for_it_unless_that_is_empty(tmp_path):
    units = dict.fromkeys(("csrc/gemm.cu", "csrc/marlin.cu", "csrc/fa3.cu", UNIT), "sm_121a")
    files = {"cmake/kiln/arch-sets.txt": "CUTLASS csrc/gemm.cu\nMARLIN csrc/marlin.cu\nFA3 csrc/fa3.cu\n"}
    codes = run_rules(tmp_path, "spark", units, files=files).codes
    assert codes == units | {"csrc/gemm.cu": "sm_120f", "csrc/marlin.cu": "sm_121"}


def test_with_several_gpus_a_source_gets_what_each_would_get_alone(tmp_path):
    cases = {
        UNIT: ("sm_80 sm_90 sm_103a sm_120", "sm_86 sm_90 sm_120"),
        "csrc/marlin.cu": ("sm_80 compute_80", "sm_86 sm_90a sm_120"),
        "csrc/gemm.cu": ("sm_120a", "sm_120f"),
        "csrc/machete/mm.cu": ("sm_86 sm_90a", "sm_90a"),
        "csrc/foreign.cu": ("sm_100f", "sm_100f"),
        C2X: ("sm_80 compute_89", "sm_86"),
    }
    units = {source: given for source, (given, _) in cases.items()}
    files = {"cmake/kiln/arch-sets.txt": "CUTLASS csrc/gemm.cu\n"}
    outcome = run_rules(tmp_path, "ampere+hopper+rtx-blackwell", units, files=files, when=["several-gpus"])
    assert outcome.codes == {source: chosen for source, (_, chosen) in cases.items()}
