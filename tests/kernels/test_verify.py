"""`verify` on small real wheels, libraries and environments."""

import struct
import zipfile
from dataclasses import replace

import pytest
from support import kiln, make_wheel, write_files

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.kernels.fatbin import Image
from vllm_kiln.kernels.linkage import check_symbol_versions
from vllm_kiln.kernels.subject import Subject, open_subject, read_wheel_libraries
from vllm_kiln.kernels.verify import Check, verify
from vllm_kiln.pipeline.workspace.probe import make_providers
from vllm_kiln.policy.families import Family
from vllm_kiln.policy.manylinux import find_symbol_limits
from vllm_kiln.wheels.pack import write_wheel

KERNEL = "__global__ void rms_norm_kernel(float* x) { x[0] = 1; }"
GEMM = "csrc/quantization/cutlass/scaled_mm_sm100.cu"


def report(path, profile, driver="13.0", strict=False):
    with open_subject(path, path.parent) as subject:
        return verify(subject, Check(find_profile(str(profile)), Minor.parse(driver), strict))


def ids(report, severity="error"):
    return {finding.id for finding in report.findings if finding.severity == severity}


def edited(library, position, value):
    """The library with bytes changed in the header of its first image."""
    with library.open("r+b") as stream:
        stream.seek(read_library("", library).containers[0].images[0].offset + position)
        stream.write(value)
    return library


def test_ptx_is_a_warning_an_error_when_strict_and_an_error_when_too_new(arm_wheel, profiles):
    lenient = report(arm_wheel, profiles["thor"])
    assert (lenient.ok, ids(lenient, "warning")) == (True, {"ptx-jit", "profile-incomplete", "compiler-fault"})
    assert lenient.features["AWQ and GPTQ"].verdict == "slow to start"
    assert lenient.features["FP8"].verdict == "works"
    assert ids(report(arm_wheel, profiles["thor"], strict=True)) == {"ptx-jit"}
    assert ids(report(arm_wheel, profiles["thor"], driver="12.9")) == {"ptx-too-new", "cuda-runtime"}


def test_json_for_one_profile_and_for_several(arm_wheel, profiles):
    one = kiln("verify", arm_wheel, "--profile", profiles["spark"], "--json")
    assert (one.code, one.json["ok"]) == (0, True)
    assert one.statuses() == {"core": "compatible", "moe": "compatible", "marlin": "jit", "fa2": "jit"}
    assert one.json["families"]["marlin"]["kernels"] == 2
    assert one.json["libraries"]["vllm/_C.abi3.so"]["ptx"] == {"sm_80": 1, "sm_89": 1}
    several = kiln("verify", arm_wheel, "-p", f"{profiles['thor']},{profiles['orin']}", "--json")
    assert several.code == 1
    assert {name: result["ok"] for name, result in several.json["profiles"].items()} == {"thor": True, "orin": False}


def test_gpus_share_what_is_read_of_a_wheel_and_each_gets_its_own_report(arm_wheel, profiles, monkeypatch):
    thor = find_profile(str(profiles["thor"]))
    own = Family(name="norms", title="Norms", kernel="rms_norm")
    renamed = thor.model_copy(update={"family": (own,), "families": (*thor.families, "norms")})
    checks = [Check(profile, Minor(13, 2)) for profile in (*map(find_profile, ("orin", "spark")), thor, renamed)]
    alone = []
    for check in checks:
        with open_subject(arm_wheel, arm_wheel.parent) as subject:
            alone.append(verify(subject, check))
    assert "norms" in alone[-1].families
    with open_subject(arm_wheel, arm_wheel.parent) as subject:
        assert [verify(subject, check) for check in checks] == alone
        monkeypatch.delattr(Image, "code")
        assert verify(subject, checks[2]) == alone[2]


@pytest.mark.parametrize("room", [0, 3 << 19, 1 << 30])
def test_python_files_are_read_whole_whether_or_not_they_can_be_kept(tmp_path, monkeypatch, room):
    monkeypatch.setattr("vllm_kiln.kernels.subject._MAX_KEPT_BYTES", room)
    long = "# filler\n" * 250_000 + "last = 1\n"
    wheel = make_wheel(tmp_path, "aarch64", {"vllm/long.py": long, "vllm/a.py": "from vllm.long import last, lost\n"})
    with open_subject(wheel, tmp_path) as subject:
        assert subject.contents.record == ()
        assert [missing.whole for missing in subject.contents.package.unresolved] == ["vllm.long.lost"]


def test_some_libraries_are_read_alone_and_damage_to_any_other_is_refused(arm_wheel, tmp_path):
    wanted = "vllm/_moe_C.abi3.so"
    part = read_wheel_libraries(arm_wheel, tmp_path / "part", wanted.__eq__)
    assert ([library.name for library in part.libraries], str(part.torch)) == ([wanted], "torch==2.14.0")
    with zipfile.ZipFile(arm_wheel) as whole, zipfile.ZipFile(damaged := tmp_path / arm_wheel.name, "w") as copy:
        for name in whole.namelist():
            copy.writestr(name, whole.read(name) + (b"!" if name == "vllm/_C.abi3.so" else b""))
    with pytest.raises(InputError, match=r"_C\.abi3\.so does not match the RECORD"):
        read_wheel_libraries(damaged, tmp_path / "other", wanted.__eq__)


def test_the_table_speaks_of_features(arm_wheel, profiles):
    lines = [" ".join(line.split()) for line in kiln("verify", arm_wheel, "-p", profiles["thor"]).out.splitlines()]
    assert "marlin jit (2)" in lines
    assert "AWQ and GPTQ slow to start (marlin)" in lines


def test_a_family_with_no_kernels_is_absent(arm_wheel):
    whole = report(arm_wheel, "thor")
    assert (whole.families["nvfp4_sm100"].status, whole.features["NVFP4"].verdict) == ("absent", "fails")
    # vLLM would not call it on Thor, so it is no error for a user.
    assert [finding.severity for finding in whole.findings if "cutlass_mla" in finding.message] == ["note", "note"]


def test_the_wrong_cpu_fails_every_feature(x86_wheel, profiles):
    result = report(x86_wheel, profiles["thor"])
    assert ids(result) == {"wrong-cpu"}
    assert result.features["FP8"].verdict == "fails"


def test_one_unit_without_the_arch_fails_although_the_library_has_it(arm, tmp_path):
    units = [arm.unit(KERNEL, "sm_121"), arm.unit("__global__ void activation_kernel() {}", "sm_120a")]
    result = report(arm.library(tmp_path / "_C.so", *units), "spark")
    assert (result.families["core"].status, result.families["core"].kernels) == ("absent", 2)
    assert result.findings[0].evidence == ("_C.so [sm_120a]: _Z17activation_kernelv",)


@pytest.fixture
def with_a_new_kernel(arm, arm_wheel, tmp_path):
    """Gives the toy's official wheel with a kernel that no release has, compiled for these archs."""

    def wheel(codes):
        zipfile.ZipFile(arm_wheel).extractall(tmp_path / "tree")
        unit = arm.unit("namespace vllm { __global__ void brand_new() {} }", codes)
        arm.library(tmp_path / "tree/vllm/_new_C.abi3.so", unit)
        write_wheel(tmp_path / "tree", tmp_path / arm_wheel.name)
        return tmp_path / arm_wheel.name

    return wheel


@pytest.mark.parametrize(
    ("codes", "status", "severity", "when_strict"),
    [("sm_110", "native", "note", "note"), ("sm_90a", "absent", "warning", "error")],
)
def test_a_new_kernel_is_unknown_and_fails_no_feature(
    with_a_new_kernel, arm_wheel, profiles, codes, status, severity, when_strict
):
    wheel = with_a_new_kernel(codes)
    before = report(arm_wheel, profiles["thor"])
    after = report(wheel, profiles["thor"])
    unknown = after.families.pop("unknown")
    assert (unknown.verdict, unknown.status, unknown.kernels) == ("unknown", status, 1)
    assert (after.ok, after.families, after.features) == (True, before.families, before.features)
    [finding] = [finding for finding in after.findings if finding.id == "unknown-kernel"]
    assert (finding.severity, finding.evidence) == (severity, (f"vllm/_new_C.abi3.so [{codes}]: _ZN4vllm9brand_newEv",))
    assert "unknown-kernel" in ids(report(wheel, profiles["thor"], strict=True), when_strict)


@pytest.mark.parametrize(("codes", "status"), [("sm_80 compute_80", "native"), ("sm_90a", "absent")])
def test_a_new_kernel_is_retargeted_where_it_can_be(with_a_new_kernel, profiles, tmp_path, codes, status):
    result = kiln("retarget", with_a_new_kernel(codes), "-p", profiles["thor"], "--out", tmp_path / "out", "--json")
    assert result.code == 0, result.err
    assert result.json["manifest"]["verification"]["families"]["unknown"]["status"] == status


def test_a_lone_library_fails_on_a_new_kernel_without_code(arm, tmp_path):
    library = arm.library(tmp_path / "_C.so", arm.unit("__global__ void brand_new() {}", "sm_120a"))
    assert ids(report(library, "spark")) == {"unknown-kernel"}


@pytest.mark.parametrize(("codes", "status"), [("sm_110f", "native"), ("sm_110", "hollow"), ("compute_80", "hollow")])
def test_a_gemm_without_mma_is_hollow(arm, tmp_path, codes, status):
    result = report(arm.library(tmp_path / "_C.so", arm.unit(GEMM, codes)), "thor")
    assert (result.families["cutlass_fp8_sm100"].status, result.ok) == (status, status == "native")


@pytest.mark.parametrize("codes", ["sm_110", "compute_80"])
def test_a_gemm_is_judged_with_the_functions_that_it_calls(arm, tmp_path, codes):
    source = """
    #include "mma.cuh"
    __device__ __noinline__ void idle(unsigned* x) { x[0]++; }
    __device__ __noinline__ void inner(unsigned* x) { multiply(x); }
    __device__ __noinline__ unsigned outer(unsigned* x) { inner(x); return x[9]; }
    __global__ void hollow_enable_sm100(unsigned* x) { idle(x); }
    __global__ void real_enable_sm100(unsigned* x) { x[1] = outer(x); }
    """
    result = report(arm.library(tmp_path / "_C.so", arm.unit(source, codes)), "thor")
    [[line]] = [finding.evidence for finding in result.findings if finding.id == "kernels-hollow"]
    assert "hollow_enable_sm100" in line


def test_thors_old_name(arm, tmp_path):
    library = edited(arm.library(tmp_path / "_C.so", arm.unit(KERNEL, "sm_110")), 28, struct.pack("<I", 101))
    result = report(library, "thor")
    assert (result.families["core"].status, ids(result, "warning")) == ("native", {"old-arch-name", "compiler-fault"})


@pytest.mark.parametrize(("position", "value"), [(0, b"\x09"), (41, b"\x00"), (-12, b"\x02")])
def test_an_unknown_kind_compression_or_version_is_unread(arm, tmp_path, position, value):
    library = arm.library(tmp_path / "_C.so", arm.unit(KERNEL, "sm_110", "--compress-mode=size"))
    result = report(edited(library, position, value), "thor")
    assert (result.families["core"].status, ids(result, "warning")) == ("unread", {"unread"})
    assert not report(library, "thor", strict=True).ok


def test_a_library_without_sections_makes_its_families_unread_not_absent(arm, profiles, tmp_path):
    library = arm.library(tmp_path / "_C.so", arm.unit(KERNEL, "sm_110"))
    data = bytearray(library.read_bytes())
    data[40:48] = bytes(8)
    data[60:64] = bytes(4)
    library.write_bytes(data)
    result = report(make_wheel(tmp_path, "aarch64", {"vllm/_C.abi3.so": library}), profiles["thor"])
    assert (result.families["marlin"].status, result.features["AWQ and GPTQ"].verdict) == ("unread", "unknown")


def test_a_version_from_a_clone_without_tags_hides_no_family(arm, tmp_path):
    library = arm.library(tmp_path / "_C.so", arm.unit(KERNEL, "sm_110"))
    result = report(make_wheel(tmp_path, "aarch64", {"vllm/_C.abi3.so": library}, "0.1.dev1"), "thor")
    assert (result.families["fp4_quant"].status, ids(result, "warning")) == (
        "absent",
        {"unknown-release", "compiler-fault"},
    )


def test_a_symbol_left_by_a_gated_out_source(arm, tmp_path):
    library = arm.library(tmp_path / "_C.so", arm.unit("csrc/bindings.cpp", ""), arm.unit(KERNEL, "sm_110"))
    errors = [finding for finding in report(library, "thor").findings if finding.severity == "error"]
    expected = ("undefined-symbol", ("_C.so: _Z15launch_rms_normPf",))
    assert [(error.id, error.evidence) for error in errors] == [expected]


def test_glibc_and_libstdcxx(arm, tmp_path):
    unit = arm.unit('#include <iostream>\nvoid f() { std::cout << "x"; }', "", "-x", "c++")
    arm.run(arm.toolchain.gnu("g++"), "-shared", unit, "-o", tmp_path / "new.so")
    libraries = [read_library("new.so", tmp_path / "new.so")]

    def list_evidence(glibc, glibcxx):
        limits = find_symbol_limits(glibc, glibcxx)
        return [finding.evidence for finding in check_symbol_versions(libraries, limits, "")]

    assert list_evidence(Minor(2, 39), "3.4.33") == []
    assert list_evidence(Minor(2, 12), "3.4.30") == [("new.so: GLIBC_2.17",), ("new.so: GLIBCXX_3.4.32",)]
    libraries = [replace(libraries[0], versions=frozenset({"CXXABI_1.3.15"}))]
    assert list_evidence(Minor(2, 39), "3.4.33") == []
    assert list_evidence(Minor(2, 39), "3.4.30") == [("new.so: CXXABI_1.3.15",)]


def test_an_environment_is_checked_against_its_own_torch(arm, profiles, tmp_path):
    site = tmp_path / "venv/lib/python3.12/site-packages"
    caller = "namespace c10 { void gone(); }\nvoid f() { c10::gone(); }"
    library = arm.library(tmp_path / "_C.so", arm.unit(KERNEL, "sm_110"), arm.unit(caller, "", "-x", "c++"))
    zipfile.ZipFile(make_wheel(tmp_path, "aarch64", {"vllm/_C.abi3.so": library})).extractall(site)
    assert kiln("verify", tmp_path / "venv", "-p", profiles["thor"], "--json").errors("torch-abi") == []
    (site / "torch").symlink_to(arm.toolchain.torch)
    (site / "torch-2.14.0.dist-info").mkdir()
    [finding] = kiln("verify", tmp_path / "venv", "-p", profiles["thor"], "--json").errors("torch-abi")
    assert finding["evidence"] == ["vllm/_C.abi3.so: _ZN3c104goneEv"]


@pytest.mark.skipif(get_host_cpu() != "x86_64", reason="loads x86-64 libraries")
def test_code_runs_only_when_asked(x86, tmp_path):
    mark = tmp_path / "ran"
    source = f'#include <stdio.h>\n{KERNEL}\nstatic FILE* mark = fopen("{mark}", "w");'
    options = [x86.library(tmp_path / "_C.so", x86.unit(source, "sm_86")), "-p", "ampere", "--json"]
    assert kiln("verify", *options, "--python", x86.toolchain.venv).code == 0
    assert not mark.exists()
    loaded = kiln("verify", *options, "--python", x86.toolchain.python, "--load")
    assert mark.exists()
    assert "_C::rms_norm" in loaded.errors("op-missing")[0]["evidence"]


@pytest.mark.skipif(get_host_cpu() != "x86_64", reason="loads x86-64 libraries")
def test_a_crash_while_loading_is_an_error(x86, tmp_path):
    source = f"#include <signal.h>\n{KERNEL}\nstatic int crash = raise(SIGSEGV);"
    library = x86.library(tmp_path / "_C.so", x86.unit(source, "sm_86"))
    result = kiln("verify", library, "-p", "ampere", "--json", "--python", x86.toolchain.venv, "--load")
    assert result.errors("load-failed")[0]["evidence"][0] == "exit status 139"


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "does not exist"),
        ("text", "truncated, damaged or not a wheel"),
        ("truncated", "truncated, damaged or not a wheel"),
        ("foreign", "not a vLLM wheel"),
        ("escape", "escapes its folder"),
        ("swollen", "past the limit"),
        ("fatbin", "does not fit its container"),
        ("cut library", "runs past the end of the file"),
        ("bad name", "truncated, damaged or not a wheel"),
        ("moved checkout", "is missing or cannot be read"),
        ("folder", "vLLM is not installed"),
    ],
)
def test_bad_input_is_refused(arm, arm_wheel, tmp_path, fault, message):
    path = tmp_path / "input.whl"
    makers = {
        "missing": lambda: None,
        "text": lambda: path.write_text("<html>404</html>"),
        "truncated": lambda: path.write_bytes(arm_wheel.read_bytes()[:20_000]),
        "foreign": lambda: write_zip(path, {"six-1.0.dist-info/METADATA": ""}),
        "escape": lambda: write_zip(path, {"../outside.so": ""}),
        "swollen": lambda: write_zip(path, {"vllm/_C.so": bytes(260 << 20)}),
        "fatbin": lambda: edited(arm.library(path, arm.unit(KERNEL, "sm_110")), 8, b"\xff" * 8),
        "cut library": lambda: path.write_bytes(arm.library(path, arm.unit(KERNEL, "sm_110")).read_bytes()[:-900]),
        "bad name": lambda: (write_zip(path, {"é": ""}), path.write_bytes(path.read_bytes().replace(b"\xa9", b"\xff"))),
        "moved checkout": lambda: write_files(path, {"vllm-0.35.0.dist-info/direct_url.json": ""}),
        "folder": path.mkdir,
    }
    makers[fault]()
    result = kiln("verify", path, "--profile", "thor")
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_a_library_for_another_python_may_use_that_pythons_functions(arm, tmp_path):
    unit = arm.unit('extern "C" void PyFuture_New();\nvoid call() { PyFuture_New(); }', "", "-x", "c++")
    check = Check(find_profile("thor"), Minor(13, 0), providers=make_providers(arm.toolchain))
    for name, undefined in (("_C.cpython-399-aarch64-linux-gnu.so", False), ("_C.abi3.so", True)):
        library = read_library(name, arm.library(tmp_path / name, unit))
        found = {finding.id for finding in verify(Subject(name, (library,)), check).findings}
        assert ("undefined-symbol" in found) == undefined


def test_a_feature_is_unknown_where_profile_and_wheel_both_lack_what_vllm_calls(arm_wheel, profiles):
    feature = report(arm_wheel, profiles["spark"]).features["FP8"]
    assert (feature.verdict, feature.note) == ("unknown", "the profile omits cutlass_fp8_sm120")


def test_thor_must_have_the_mxfp4_moe(arm_wheel):
    whole = report(arm_wheel, "thor")
    assert [finding.severity for finding in whole.findings if "(fp4_moe_sm100)" in finding.message] == ["error"]
