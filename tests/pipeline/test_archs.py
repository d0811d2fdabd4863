"""A profile's archs, on plans of the toy. tests/patches has each CMake rule by itself."""

import re

import pytest
from support import kiln, write_files

from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.gpus.target import resolve
from vllm_kiln.pipeline.plan.arch_sets import write_arch_sets
from vllm_kiln.pipeline.plan.gate1 import check_plan
from vllm_kiln.records.plan import Plan, Unit

GEMM = "csrc/quantization/w8a8/cutlass/c3x/scaled_mm_sm120_fp8.cu"
# The toy asks for no tight compression, and has no long or large unit and none that parses torch's headers.
ALWAYS_IDLE = {"quick-compression", "merge-small-units", "split-long-units", "split-large-gemms"}


@pytest.fixture
def plan(profiles, arm_wheel, toy):
    options = ["--vllm", toy, "--release-wheel", arm_wheel, "--cutlass", "bundled", "--json"]
    return lambda profile=profiles["spark"]: kiln("plan", "--profile", profile, *options)


def add_units(toy, archs, more=""):
    write_files(toy, dict.fromkeys(archs, ""))
    with (toy / "CMakeLists.txt").open("a") as lists:
        lists.writelines(f'target_sources(_C PRIVATE {name})\ngencode({name} "{archs[name]}")\n' for name in archs)
        lists.write(more)


def list_idle(result):
    findings = result.json["findings"]
    return {finding["message"].split("'")[1] for finding in findings if finding["id"] == "patch-no-effect"}


def test_a_plan_has_native_code_and_names_new_units_and_patches_that_changed_nothing(plan, toy):
    write_files(toy, {"csrc/by_target.cu": ""})
    by_target = "extension(_new_C csrc/by_target.cu)\nset_property(TARGET _new_C PROPERTY CUDA_ARCHITECTURES 80)\n"
    add_units(toy, {"csrc/portable.cu": "8.0+PTX", "csrc/family.cu": "12.0f+PTX"}, by_target)
    result = plan()
    assert result.code == 0, result.err
    sass = {unit["source"]: unit["sass"] for unit in result.json["units"]}
    assert [sass[f"csrc/{name}.cu"] for name in ("portable", "family", "by_target")] == [["12.1"], ["12.0f"], ["12.1"]]
    assert [unit["ptx"] for unit in result.json["units"] if unit["ptx"]] == []
    [unknown] = [finding for finding in result.json["findings"] if finding["id"] == "unknown-unit"]
    assert "csrc/family.cu: sm_120f" in unknown["evidence"]
    assert not any("marlin" in line or "topk" in line for line in unknown["evidence"])
    assert list_idle(result) == ALWAYS_IDLE


def test_gate_1_refuses_code_for_another_gpu_alone_and_names_patches_that_changed_nothing(plan, toy):
    lists = toy / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace('"8.0+PTX"', '"12.0a"').replace(".9+PTX", ".9"))
    add_units(toy, {"csrc/new0.cu": "9.0a", "csrc/new1.cu": "9.0a+PTX", "csrc/new2.cu": "12.0a"})
    result = plan()
    assert [finding["evidence"] for finding in result.errors("wrong-arch")] == [
        ["csrc/quantization/marlin/marlin.cu: sm_120a"],
        [
            "csrc/new0.cu: sm_90a (unknown)",
            "csrc/new1.cu: sm_90a, sm_90a PTX (unknown)",
            "csrc/new2.cu: sm_120a (unknown)",
        ],
    ]
    assert (result.code, list_idle(result)) == (1, {*ALWAYS_IDLE, "marlin-native"})
    assert "The patch 'marlin-native' applied and changed nothing." in result.err


@pytest.mark.parametrize(
    ("source", "sass", "shown"),
    [("csrc/quantization/cutlass/scaled_mm_c2x.cu", ["12.1"], "sm_121"), ("csrc/layernorm.cu", [], "no arch")],
)
def test_gate_1_refuses_a_c2x_unit_that_has_stayed_and_a_unit_with_no_arch(source, sass, shown):
    profile = find_profile("spark")
    family = profile.catalogue.classify_source("_C.abi3.so", source, profile.reachable).name
    unit = Unit(source=source, library="_C.abi3.so", family=family, cuda=True, sass=sass)
    findings = check_plan(Plan(targets=(), units=(unit,)), resolve(profile), [])
    assert [list(finding.evidence) for finding in findings if finding.id == "wrong-arch"] == [[f"{source}: {shown}"]]


def copy_spark(original, folder, **sets):
    """Copy a Spark's profile, with other lists in its first arch sets."""
    text = original.read_text()
    for name, arch in sets.items():
        text = re.sub(rf"(?m)^{name} = .*", f'{name} = ["{arch}"]', text, count=1)
    (path := folder / "spark.toml").write_text(text)
    return path


def test_the_profiles_arch_sets_decide_what_is_compiled_and_assembled(plan, profiles, toy, tmp_path):
    add_units(toy, {GEMM: "12.0f", "csrc/family.cu": "12.0f"})
    result = plan(copy_spark(profiles["spark"], tmp_path, cutlass="12.1a", marlin="12.0", fa2="12.0"))
    assert result.code == 0, result.err
    assert {name: family["archs"] for name, family in result.json["families"].items()} == {
        "core": ["sm_121", "sm_121a"],
        "moe": ["sm_121"],
        "cutlass_fp8_sm120": ["sm_121a"],
        "marlin": ["sm_120"],
        "fa2": ["sm_120"],
    }


@pytest.mark.parametrize(
    ("family", "sass", "ptx", "line"),
    [
        ("cutlass_fp8_sm120", "12.0f", [], "CUTLASS csrc/unit.cu\n"),
        ("marlin", "12.0", [], "MARLIN csrc/unit.cu\n"),
        ("marlin", "12.0f", [], "CUTLASS csrc/unit.cu\n"),
        ("marlin", "12.1a", [], ""),
        ("core", "12.0f", [], "CUTLASS csrc/unit.cu\n"),
        ("core", "12.1", [], ""),
        ("cutlass_fp8_sm120", "12.1a", [], ""),
        ("cutlass_fp8_sm120", "9.0a", [], ""),
        ("cutlass_fp8_sm120", "12.0f", ["12.0f"], ""),
    ],
)
def test_only_sass_that_the_gpu_runs_is_given_another_arch_set_and_only_once(
    profiles, tmp_path, family, sass, ptx, line
):
    target = resolve(find_profile(str(copy_spark(profiles["spark"], tmp_path, cutlass="12.1a"))))
    unit = Unit(source="csrc/unit.cu", library="_C", family=family, cuda=True, sass=[sass], ptx=ptx)
    plan = Plan(targets=(), units=(unit,))
    assert [write_arch_sets(tmp_path, plan, target) for _ in range(2)] == [bool(line), False]
    assert "".join(file.read_text() for file in tmp_path.glob("cmake/kiln/*")) == line


@pytest.mark.parametrize(("archs", "is_refused"), [('["12.1a"]', False), ('["12.1"]', True), ("[]", True)])
def test_gate_1_refuses_a_cutlass_set_that_would_leave_gemms_with_no_code(profiles, tmp_path, archs, is_refused):
    (path := tmp_path / "spark.toml").write_text(profiles["spark"].read_text().replace('["12.0f"]', archs))
    target = resolve(find_profile(str(path)))
    unit = Unit(
        source=GEMM, library="_C", family="cutlass_fp8_sm120", cuda=True, sass=target.archs.cutlass or ["12.0f"]
    )
    findings = check_plan(Plan(targets=(), units=(unit,)), target, ())
    blamed = ["the profile's `cutlass` archs" in finding.message for finding in findings if finding.id == "wrong-arch"]
    assert blamed == [True] * is_refused


@pytest.mark.parametrize("name", ["rtx-blackwell", "spark", "ampere+rtx-blackwell"])
def test_marlin_keeps_the_family_arch_that_some_releases_give_it(tmp_path, name):
    target = resolve(find_profile(name))
    unit = Unit(source="csrc/marlin.cu", library="_C", family="marlin", cuda=True, sass=target.archs.cutlass)
    assert not write_arch_sets(tmp_path, Plan(targets=(), units=(unit,)), target)
