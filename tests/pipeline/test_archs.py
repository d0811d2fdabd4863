"""The patches choose each unit's archs from its flags, however CMake came by them."""

import pytest
from support import ROOT, TOY, kiln, write_files

# The flags that CMake gives a source, and what a Spark's plan has for it.
FLAGS = {
    "-gencode=arch=compute_80,code=compute_80": ["12.1"],
    "--generate-code=arch=compute_90,code=[sm_90,compute_90]": ["12.1"],
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode;arch=compute_120,code=sm_120>": ["12.1"],
    "-gencode;arch=compute_120f,code=sm_120f;-gencode;arch=compute_120f,code=compute_120f": ["12.0f"],
    "-gencode=arch=compute_90a,code=sm_90a;--use_fast_math;-gencode=arch=compute_121a,code=sm_121a": ["12.1a"],
}


@pytest.fixture
def plan(profiles, arm_wheel):
    options = ["--profile", profiles["spark"], "--release-wheel", arm_wheel, "--cutlass", "bundled", "--json"]
    return lambda source, *more: kiln("plan", *options, "--vllm", source, *more)


def add_units(toy, flags, more=""):
    with (toy / "CMakeLists.txt").open("a") as lists:
        for number, options in enumerate(flags):
            write_files(toy, {f"csrc/new{number}.cu": ""})
            lists.write(f"target_sources(_C PRIVATE csrc/new{number}.cu)\n")
            lists.write(f'set_property(SOURCE csrc/new{number}.cu PROPERTY COMPILE_OPTIONS "{options}")\n')
        lists.write(more)


def test_portable_and_rounded_code_becomes_native_and_a_new_unit_is_named(plan, toy, cache):
    write_files(toy, {"csrc/by_target.cu": ""})
    add_units(
        toy, FLAGS, "extension(_new_C csrc/by_target.cu)\nset_property(TARGET _new_C PROPERTY CUDA_ARCHITECTURES 80)\n"
    )
    result = plan(toy)
    assert result.code == 0, result.err
    units = {unit["source"]: unit for unit in result.json["units"]}
    assert [units[f"csrc/new{number}.cu"]["sass"] for number in range(len(FLAGS))] == list(FLAGS.values())
    assert units["csrc/by_target.cu"]["sass"] == ["12.1"]
    assert [unit["ptx"] for unit in units.values() if unit["ptx"]] == []
    assert "--use_fast_math" in (cache.root / "work/spark-0.35.0/build/build.ninja").read_text()
    [unknown] = [finding for finding in result.json["findings"] if finding["id"] == "unknown-unit"]
    assert "csrc/new3.cu: sm_120f" in unknown["evidence"]
    assert not any("marlin" in line or "topk" in line for line in unknown["evidence"])


def test_code_for_another_gpu_alone_is_never_retargeted(plan, toy):
    hopper = "-gencode=arch=compute_90a,code=sm_90a"
    add_units(
        toy, [hopper, f"{hopper};-gencode=arch=compute_90a,code=compute_90a", "-gencode=arch=compute_120a,code=sm_120a"]
    )
    [finding] = plan(toy).errors("wrong-arch")
    assert finding["evidence"] == [
        "csrc/new0.cu: sm_90a (unknown)",
        "csrc/new1.cu: sm_90a, sm_90a PTX (unknown)",
        "csrc/new2.cu: sm_120a (unknown)",
    ]


def test_machetes_entry_point_is_given_hoppers_arch_and_no_other_source_is(plan, toy, tmp_path):
    sources = ("csrc/quantization/machete/machete_pytorch.cu", "csrc/new.cu")
    write_files(toy, dict.fromkeys(sources, ""))
    add_units(toy, [], f"target_sources(_C PRIVATE {' '.join(sources)})\n")
    # The toy calls itself a release that no longer needs the patch.
    (shipped,) = ROOT.glob("patches/*-machete-entry-arch.patch")
    (patch := tmp_path / "any-release.patch").write_text(shipped.read_text().replace(",<0.27", ""))
    evidence = {line for it in plan(toy, "--patch", patch).errors("wrong-arch") for line in it["evidence"]}
    assert evidence == {f"{sources[0]}: sm_90a", f"{sources[1]}: no arch (unknown)"}


def idle(result):
    return {it["message"].split("'")[1] for it in result.json["findings"] if it["id"] == "patch-no-effect"}


def test_a_patch_that_changed_nothing_is_named_in_the_plan_and_in_gate_1s_failure(plan, toy):
    # The toy asks for no tight compression, and has no long or large unit and none that parses torch's headers.
    always = {"quick-compression", "merge-small-units", "split-long-units", "split-large-gemms"}
    assert idle(plan(TOY)) == always
    lists = toy / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace('"8.0+PTX"', '"12.0a"').replace(".9+PTX", ".9"))
    failed = plan(toy)
    assert (failed.code, idle(failed)) == (1, {*always, "marlin-native"})
    assert "The patch 'marlin-native' applied and changed nothing." in failed.err


def test_c2x_stays_if_the_host_would_still_call_it(plan, toy):
    lists = toy / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("ENABLE_SCALED_MM_C2X", "OLD_GEMMS"))
    assert ["scaled_mm_c2x.cu" in it["evidence"][0] for it in plan(toy).errors("wrong-arch")] == [True]
