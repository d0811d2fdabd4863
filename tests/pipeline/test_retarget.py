"""`retarget` on small real wheels."""

import json
import re
import shutil
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from support import TOY, dumped_images, kiln, make_wheel, small_profile, write_files

from vllm_kiln.base.files import hash_file
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.host.machine import measure_capacity
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.kernels.fatbin import ZSTD_SINCE
from vllm_kiln.native.assembling import apply_rewrite, plan_rewrite
from vllm_kiln.wheels.archive import open_wheel
from vllm_kiln.wheels.contents import Files
from vllm_kiln.wheels.pack import write_wheel
from vllm_kiln.wheels.record import find_record_faults

NAME = "vllm-0.35.0+spark.retargeted-cp38-abi3-manylinux_2_28_aarch64.whl"


@pytest.fixture(scope="module")
def spark(arm_wheel, profiles, tmp_path_factory):
    out = tmp_path_factory.mktemp("retargeted")
    before = hash_file(arm_wheel)
    result = kiln("retarget", arm_wheel, "--profile", profiles["spark"], "--out", out, "--json")
    assert result.code == 0, result.err
    assert hash_file(arm_wheel) == before
    zipfile.ZipFile(out / NAME).extractall(out / "tree")
    return out


def test_it_passes_strict_verification(spark, profiles):
    result = kiln("verify", spark / NAME, "--profile", profiles["spark"], "--strict", "--json")
    assert result.code == 0
    assert result.statuses() == {"core": "compatible", "moe": "compatible", "marlin": "native", "fa2": "native"}


def test_cuobjdump_reads_it_and_each_container_keeps_one_image(spark, cuobjdump):
    libraries = {path.name: path for path in (spark / "tree").rglob("*.so")}
    assert sorted(libraries) == ["_C.abi3.so", "_moe_C.abi3.so", "_vllm_fa2_C.abi3.so"]
    assert dumped_images(cuobjdump, libraries["_vllm_fa2_C.abi3.so"]) == {"cubin": {"sm_121": 1}, "ptx": {}}
    main = dumped_images(cuobjdump, libraries["_C.abi3.so"])
    assert (main["cubin"]["sm_120"], main["cubin"]["sm_121"], main["ptx"]) == (1, 1, {})
    assert [len(box.images) for box in read_library("", libraries["_C.abi3.so"]).containers] == [1, 1, 1, 1]


def test_host_code_and_container_addresses_are_untouched(spark, arm_wheel, tmp_path):
    old = read_library("", tmp_path / zipfile.ZipFile(arm_wheel).extract("vllm/_C.abi3.so", tmp_path))
    new = read_library("", spark / "tree/vllm/_C.abi3.so")
    assert [box.offset for box in new.containers] == [box.offset for box in old.containers]
    for part in (slice(old.containers[0].offset), slice(old.device_code_end, None)):
        assert new.file.read_bytes()[part] == old.file.read_bytes()[part]


def test_it_is_a_valid_wheel_with_a_local_version(spark):
    info = spark / "tree/vllm-0.35.0+spark.retargeted.dist-info"
    assert "\nVersion: 0.35.0+spark.retargeted\n" in (info / "METADATA").read_text()
    assert "0.35.0+spark.retargeted" in (spark / "tree/vllm/_version.py").read_text()
    assert (info / "kiln.lock").read_text() == (spark / "kiln.lock").read_text()
    with open_wheel(spark / NAME) as wheel:
        assert list(find_record_faults(Files.packed(wheel))) == []


def test_a_second_run_assembles_nothing_and_gives_the_same_bytes(spark, arm_wheel, profiles, cache, tmp_path):
    cubins = {path: path.stat().st_mtime_ns for path in (cache.root / "cubins").iterdir()}
    assert kiln("retarget", arm_wheel, "--profile", profiles["spark"], "--out", tmp_path).code == 0
    assert {path: path.stat().st_mtime_ns for path in (cache.root / "cubins").iterdir()} == cubins
    assert hash_file(tmp_path / NAME) == hash_file(spark / NAME)


def test_reproduce_names_the_file_and_section_that_differ(spark, arm_wheel, tmp_path):
    tree = shutil.copytree(spark / "tree", tmp_path / "tree")
    library = read_library("", tree / "vllm/_moe_C.abi3.so")
    with library.file.open("r+b") as stream:
        stream.seek(library.device_code_end - 1)
        stream.write(b"\1")
    write_wheel(tree, tmp_path / NAME)
    result = kiln("reproduce", tmp_path / NAME, "--release-wheel", arm_wheel, "--json", cwd=tmp_path)
    assert result.code == 1
    assert result.json["sha256"]["reproduced"] == hash_file(spark / NAME)
    assert any(
        "vllm/_moe_C.abi3.so" in str(finding) and ".nv_fatbin" in str(finding) for finding in result.errors("differs")
    )


def test_reproduce_sends_a_retarget_of_version_0_1_to_that_version(spark, tmp_path):
    lock = json.loads((spark / "kiln.lock").read_text()) | {"kiln": "0.1.0"}
    del lock["code"], lock["kind"]
    wheel = make_wheel(tmp_path, "aarch64", {"vllm-0.35.0.dist-info/kiln.lock": json.dumps(lock)})
    result = kiln("reproduce", wheel, "--json", cwd=tmp_path)
    [refusal] = result.errors()
    assert (result.code, "was made by vllm-kiln 0.1.0 (its last commit is" in refusal["message"]) == (2, True)
    assert "use `retarget`" in refusal["remedy"]


def spark_with_sets(folder, **sets):
    path = small_profile(folder, "spark", ["core", "moe", "marlin", "fa2"])
    for name, archs in sets.items():
        path.write_text(re.sub(rf"(?m)^{name} = .*", f"{name} = {json.dumps(archs)}", path.read_text()))
    return path


def read_archs(wheel, cuobjdump, folder):
    """List the archs of FA2's and of Marlin's container. NVIDIA's tool must find as many images in FA2."""
    zipfile.ZipFile(wheel).extractall(folder)
    attention = folder / "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so"
    found = {}
    for name, file, symbol in (("fa2", attention, b"flash"), ("marlin", folder / "vllm/_C.abi3.so", b"Marlin")):
        with file.open("rb") as stream:
            [container] = (box for box in read_library("", file).containers if symbol in box.images[0].code(stream))
        assert {image.kind for image in container.images} == {"cubin"}
        found[name] = sorted(str(image.arch) for image in container.images)
    assert sum(dumped_images(cuobjdump, attention)["cubin"].values()) == len(found["fa2"])
    return found


@pytest.mark.parametrize(
    ("command", "sets"),
    [
        ("retarget", {"fa2": ["12.0"], "marlin": ["12.1"]}),
        ("retarget", {"fa2": ["12.1a"], "marlin": ["12.0f"]}),
        ("retarget", {"fa2": ["12.0", "12.1"], "marlin": ["12.0", "12.1"]}),
        ("build --reuse-release", {"fa2": ["12.0"], "marlin": ["12.0", "12.1"]}),
        # Here Marlin is compiled, and only FA2 is assembled.
        ("build --cutlass bundled", {"fa2": ["12.0", "12.1"], "marlin": ["12.0"]}),
    ],
    ids=["retarget", "retarget-suffixes", "retarget-two", "reuse-release", "release"],
)
def test_the_arch_sets_decide_what_ptx_is_assembled_for(arm_wheel, cuobjdump, tmp_path, command, sets):
    inputs = [arm_wheel] if command == "retarget" else ["--vllm", TOY, "--release-wheel", arm_wheel]
    result = kiln(*command.split(), *inputs, "-p", spark_with_sets(tmp_path, **sets), "--out", tmp_path, "--json")
    assert result.code == 0, result.err
    assert read_archs(result.json["wheel"], cuobjdump, tmp_path / "tree") == sets


def test_ptx_that_is_newer_than_its_arch_set_is_assembled_for_the_gpu(arm, cache, tmp_path):
    unit = arm.unit("csrc/quantization/marlin/marlin.cu", "compute_121")
    library = read_library("vllm/_C.abi3.so", arm.library(tmp_path / "_C.abi3.so", unit))
    profile = find_profile(str(spark_with_sets(tmp_path, marlin=["12.0"])))
    [edit] = plan_rewrite(cache, [library], profile, Minor(13, 0)).assemblies
    assert (edit.families, edit.arch.sm) == ({"marlin"}, "sm_121")


def test_for_one_model_the_other_instances_become_stand_ins_that_assert(arm, cuobjdump, tmp_path):
    source = """
        #include "mma.cuh"
        namespace cutlass { struct bfloat16_t; }
        template <int head, class T> struct Flash_fwd_kernel_traits;
        __device__ int calls = 1;
        template <class Traits> __global__ void flash_fwd_kernel(unsigned* x) { multiply(x + calls); }
        template __global__ void flash_fwd_kernel<Flash_fwd_kernel_traits<HEAD, cutlass::bfloat16_t>>(unsigned*);
    """
    units = [arm.unit(source, "sm_80 compute_80", f"-DHEAD={head}", "-Dcalls=" + f"n{head}") for head in (64, 128)]
    name = "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so"
    core = arm.library(tmp_path / "core.so", arm.unit("__global__ void rms_norm_kernel(int* x) { ++*x; }", "sm_121"))
    wheel = make_wheel(tmp_path, "aarch64", {name: arm.library(tmp_path / "fa2.so", *units), "vllm/_C.abi3.so": core})
    (tmp_path / "config.json").write_text(
        '{"architectures": ["LlamaForCausalLM"], "head_dim": 64, "dtype": "bfloat16"}'
    )
    (tmp_path / "model.safetensors").touch()
    profile = small_profile(tmp_path, "spark", ["core", "fa2"])
    out = tmp_path / "out"
    result = kiln("retarget", wheel, "-p", profile, "--for-model", tmp_path, "--out", out, "--json")
    assert result.code == 0, result.err
    (made,) = out.glob("vllm-0.35.0+spark.retargeted.partial.k*.whl")
    assert json.loads((out / "kiln.lock").read_text())["left_out"] == ["fa2_head_128"]
    report = result.json["manifest"]["verification"]
    assert (report["families"]["fa2"]["status"], report["families"]["fa2"]["kernels"]) == ("native", 1)
    assert report["features"]["Attention"]["note"] == "only for the models that it was made for"

    zipfile.ZipFile(made).extractall(tree := tmp_path / "unpacked")
    symbols = subprocess.run([cuobjdump, "-symbols", tree / name], capture_output=True, text=True, check=True).stdout
    real, stand_in = symbols.split("symbols:")[1:]
    assert ("__assertfail" in real, "__assertfail" in stand_in) == (False, True)
    assert ("traitsILi128E" in stand_in, " n128" in stand_in) == (True, True)
    assert kiln("reproduce", made, "--release-wheel", wheel, cwd=tmp_path).code == 0

    # It serves the same model again, and is refused for one that needs what it lacks.
    assert kiln("retarget", made, "-p", profile, "--for-model", tmp_path, "--out", tmp_path / "same").code == 0
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("64", "128"))
    refused = kiln("retarget", made, "-p", profile, "--for-model", tmp_path, "--out", out)
    assert (refused.code, "was made for other models, and lacks fa2_head_128." in refused.err) == (2, True)
    other = kiln("retarget", wheel, "-p", profile, "--for-model", tmp_path, "--out", out, "--json")
    assert Path(other.json["wheel"]).name != made.name

    next(tree.glob("*.dist-info/kiln.lock")).unlink()
    write_wheel(tree, made)
    assert "1 of 2 kernels" in kiln("verify", made, "-p", profile, "--json").errors("kernels-hollow")[0]["message"]


def test_a_wheel_for_a_dense_model_is_not_retargeted_for_an_awq_model(arm_wheel, profiles, tmp_path):
    config = {"architectures": ["LlamaForCausalLM"]}
    awq = config | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    write_files(
        tmp_path, {"dense/config.json": json.dumps(config), "dense/model.bin": "", "awq/config.json": json.dumps(awq)}
    )
    options = ["-p", profiles["spark"], "--out", tmp_path / "out", "--json"]
    dense = kiln("retarget", arm_wheel, *options, "--for-model", tmp_path / "dense").json["wheel"]
    result = kiln("retarget", dense, *options, "--for-model", tmp_path / "awq")
    assert (result.code, "lacks marlin." in result.err) == (2, True)


def test_neither_sass_nor_ptx_gives_the_build_command(arm_wheel, profiles, tmp_path):
    result = kiln("retarget", arm_wheel, "--profile", profiles["orin"], "--out", tmp_path / "out")
    assert result.code == 1
    assert "Core kernels (core): 1 of 1 kernels have neither SASS nor PTX that runs on sm_87" in result.err
    assert "vllm-kiln build --profile orin --vllm 0.35.0" in result.err
    assert not (tmp_path / "out").exists()


def test_a_container_that_outgrows_its_room_is_refused(arm, tmp_path):
    library = arm.library(
        tmp_path / "_C.so", arm.unit("__global__ void tiny() {}", "compute_80", "--compress-mode=size")
    )
    wheel = make_wheel(tmp_path, "aarch64", {"vllm/_C.abi3.so": library})
    result = kiln("retarget", wheel, "-p", small_profile(tmp_path, "spark", ["core"]), "--out", tmp_path / "out")
    assert result.code == 1
    assert "its container has room for" in result.err
    assert not (tmp_path / "out").exists()


def test_ptxas_gets_the_options_that_nvcc_left(arm, tmp_path):
    source = "__global__ void axpy(float* x) { x[0] = x[1] * x[2] + x[3]; }"
    library = read_library("", arm.library(tmp_path / "_C.so", arm.unit(source, "compute_80", "--fmad=false")))
    with library.file.open("rb") as stream:
        assert library.containers[0].images[0].read_ptxas_options(stream) == ["--fmad", "false"]


def test_a_wheel_that_contradicts_its_record_is_refused(arm_wheel, profiles, tmp_path):
    copy = tmp_path / arm_wheel.name
    copy.write_bytes(arm_wheel.read_bytes())
    with zipfile.ZipFile(copy, "a") as wheel:
        wheel.writestr("vllm/extra.py", "")
    result = kiln("retarget", copy, "--profile", profiles["spark"], "--out", tmp_path / "out")
    assert result.code == 2
    assert "vllm/extra.py does not match the RECORD" in result.err


def test_publishing_loses_nothing_that_was_in_the_folder(spark, arm_wheel, profiles, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    assert "is not vllm-kiln's" in kiln("retarget", arm_wheel, "-p", profiles["thor"], "--out", tmp_path).err
    for name in (NAME, "manifest.json", "kiln.lock"):
        shutil.copy(spark / name, tmp_path)
    assert kiln("retarget", arm_wheel, "-p", profiles["thor"], "--out", tmp_path).code == 0
    assert len(list(tmp_path.glob("*.whl"))) == 2
    assert (tmp_path / f"{NAME}.manifest.json").read_text() == (spark / "manifest.json").read_text()


def test_a_driver_before_12_4_gets_no_zstd(x86, cache, tmp_path):
    source = "__global__ void rms_norm_kernel(float* x) { for (int i = 0; i < 99; i++) x[i] *= x[i + 1]; }"
    unit = x86.unit(source, "compute_80 sm_90 sm_100", "--compress-mode=none")
    library = read_library("_C.so", x86.library(tmp_path / "_C.so", unit))
    # The tests have no CUDA 12 nvcc to write older PTX, so CUDA 13's ptxas assembles for both.
    planned = plan_rewrite(cache, [library], find_profile("ampere"), Minor(13, 0))
    for driver, needs in (("12.2", Minor(0, 0)), ("12.4", ZSTD_SINCE)):
        copy = replace(library, file=Path(shutil.copy(library.file, tmp_path / f"{driver}.so")))
        edits = tuple(replace(edit, library=copy) for edit in planned.edits)
        apply_rewrite(cache, replace(planned, edits=edits, driver=Minor.parse(driver)), measure_capacity(1))
        [image] = read_library("", copy.file).containers[0].images
        assert (image.arch.sm, image.needs_driver, image.compressed_size > 0) == ("sm_86", needs, True)
