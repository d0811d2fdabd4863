"""Which parts of the kernel families a wheel for one model leaves out."""

import re
from functools import partial

import pytest
from support import write_files

from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.models.architectures import read_model_code
from vllm_kiln.models.fit import choose_parts, find_needed
from vllm_kiln.models.shape import TEXT_ONLY
from vllm_kiln.policy.families import read_families
from vllm_kiln.policy.parts import LeftOut, read_parts
from vllm_kiln.sources.index import Index
from vllm_kiln.sources.vllm import open_source

LLAMA = {"architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "hidden_size": 576, "num_attention_heads": 9}
EVERY_HEAD = {32, 64, 96, 128, 192, 256}
MODELS = "vllm/model_executor/models"


def left_out(*configs, code=None):
    models = {str(number): {"config.json": config} for number, config in enumerate(configs)}
    return choose_parts(models, find_profile("thor"), LeftOut(), code)


def kept(key, *configs, code=None):
    gone = left_out(*configs, code=code)
    parts = [part for part in read_parts() if getattr(part, key) and part not in gone.parts]
    return {part.name if key in ("mentions", "experts") else getattr(part, key) for part in parts}


@pytest.mark.parametrize(
    ("changes", "heads"),
    [
        ({}, {64}),
        ({"head_dim": 128}, {128}),
        ({"head_dim": None, "rope_scaling": {"factor": 8}}, {64}),
        ({"hidden_size": 720}, {96}),
        ({"head_dim": 256, "swa_head_dim": 128}, {128, 256}),
        ({"head_dim": 512}, {256}),
        ({"head_dim": "128"}, EVERY_HEAD),
        ({"num_attention_heads": 0}, EVERY_HEAD),
        ({"num_attention_heads": [9, 3]}, EVERY_HEAD),
        ({"kv_lora_rank": 512}, EVERY_HEAD),
        ({"vision_config": {}}, EVERY_HEAD),
        ({"architectures": ["MolmoForCausalLM"], "head_dim": 128}, EVERY_HEAD),
        ({"architectures": None}, EVERY_HEAD),
        ({"architectures": ["Qwen3ForCausalLM"]}, EVERY_HEAD),
        ({"architectures": ["Qwen3ForCausalLM"], "head_dim": 128}, {128}),
    ],
)
def test_head_sizes_are_rounded_up_and_all_stay_in_doubt(changes, heads):
    assert kept("head_size", LLAMA | changes) == heads


@pytest.mark.parametrize(
    ("changes", "dtypes"),
    [
        ({}, "bfloat16"),
        ({"torch_dtype": None, "dtype": "Float16"}, "float16"),
        ({"torch_dtype": "float16", "architectures": ["Gemma2ForCausalLM"]}, "float16 bfloat16"),
        ({"torch_dtype": "float16", "architectures": ["UnheardOf"]}, "float16 bfloat16"),
        ({"architectures": ["UnheardOf"]}, "bfloat16"),
        ({"torch_dtype": "float32"}, "float16 bfloat16"),
        ({"torch_dtype": None}, "float16 bfloat16"),
        ({"text_config": {"dtype": "float16"}}, "float16 bfloat16"),
    ],
)
def test_data_types(changes, dtypes):
    assert kept("dtype", LLAMA | changes) == set(dtypes.split())


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"quant_method": "awq", "bits": 4}, "u4"),
        ({"quant_method": "gptq", "bits": 4}, "u4 u4b8 e2m1"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:lm_head": {"bits": 8}}}, "u4 u4b8 e2m1 u8b128 e4m3"),
        ({"quant_method": "fp8"}, "e4m3"),
        ({"quant_method": "mxfp4"}, "e2m1"),
        ({"quant_method": "unheard-of"}, "u4 u4b8 e2m1 u8b128 e4m3"),
    ],
)
def test_marlins_weight_types(settings, weights):
    assert kept("weights", LLAMA | {"quantization_config": settings}) == set(weights.split())


def test_several_models_keep_what_any_of_them_launches():
    other = LLAMA | {"head_dim": 128, "num_experts": 8}
    assert (kept("head_size", LLAMA, other), kept("experts", LLAMA, other)) == ({64, 128}, {"experts"})
    assert (kept("experts", LLAMA), left_out()) == (set(), LeftOut())


def test_latent_attention_is_left_out_only_for_a_model_known_to_have_none():
    assert left_out(LLAMA).has_source("cutlass_mla", "csrc/attention/mla/sm100_cutlass_mla_kernel.cu")
    assert kept("latent_attention", LLAMA | {"kv_lora_rank": 512})
    assert kept("latent_attention", LLAMA | {"architectures": ["DeepseekV2ForCausalLM"]})


def test_what_a_config_need_not_show_is_kept():
    assert kept("experts", LLAMA | {"architectures": ["HfMoondream"]}) == {"experts"}
    assert kept("weights", LLAMA) == set()
    assert len(kept("weights", LLAMA | {"text_model_id": "some/model"})) == 5


def test_a_models_own_kernels_are_those_that_its_code_or_the_model_code_that_it_imports_names(tmp_path):
    registry = '"A": ("a", "A"),\n"B": (\n    "vllm.models.b",\n    "B",\n),\n"Gone": ("gone", "Gone"),\n'
    files = {
        f"{MODELS}/registry.py": registry + "# fused_minimax_m3_op\n",
        f"{MODELS}/a.py": "from .registry import everything\n",
        "vllm/models/b/__init__.py": "",
        "vllm/models/b/nvidia/model.py": "def late():\n    from vllm.model_executor.models import lender\n",
        f"{MODELS}/lender.py": "ops.hy_v4_ihc_boundary()\n",
    }
    write_files(tmp_path, files)
    every = {part.name for part in read_parts() if part.mentions}
    for names, parts in {("A",): set(), ("A", "B"): {"hy_v4"}, ("A", "C"): every, ("Gone",): every, (): every}.items():
        assert kept("mentions", LLAMA | {"architectures": [*names]}, code=partial(read_model_code, tmp_path)) == parts


def test_a_part_takes_only_its_own_kernels_and_sources():
    gone = left_out(LLAMA | {"quantization_config": {"quant_method": "awq"}})
    flash = "_ZN5flash16flash_fwd_kernelI23Flash_fwd_kernel_traitsILi{}ELi128ELi64ELi4ELb0ELb0EN7cutlass{}E"
    assert gone.narrow_to_kernel("fa2", flash.format(64, "10bfloat16_t")).names == []
    assert gone.narrow_to_kernel("fa2", flash.format(128, "6half_t")).names == ["fa2_head_128", "fa2_float16"]
    assert gone.narrow_to_kernel("fa3", flash.format(128, "6half_t")).names == []
    marlin = "csrc/quantization/marlin/sm80_kernel_{0}_{1}_{0}.cu"
    pairs = [(dtype, weights) for dtype in ("float16", "bfloat16") for weights in ("u4", "u4b8", "fe4m3fn")]
    assert [pair for pair in pairs if not gone.has_source("marlin", marlin.format(*pair))] == [("bfloat16", "u4")]
    assert gone.has_source("moe", "csrc/moe/topk.cu")
    assert not gone.has_source("moe", "csrc/moe/torch_bindings.cpp")


def test_families_and_parts_are_told_apart_and_their_order_does_not_change_the_label():
    both = LeftOut.parse(["fa2_float16", "marlin", "fa2_float16"])
    assert (both.families, both.names, both.thinned_families) == (("marlin",), ["marlin", "fa2_float16"], {"fa2"})
    assert (LeftOut.parse(["fa2_float16"]) | LeftOut(("marlin",))) == both
    assert LeftOut(("marlin", "machete")).label == LeftOut(("machete", "marlin")).label != both.label
    assert (bool(LeftOut()), LeftOut().label, str(both)) == (False, "", "marlin and the kernels of other models")
    assert both.narrow_to_kernel("marlin", "any").names == ["marlin"]


def test_a_wheel_for_one_model_names_what_another_would_miss():
    lacking = LeftOut(("marlin", "nvfp4_sm100")) | left_out(LLAMA)
    other = LLAMA | {"head_dim": 128, "quantization_config": {"quant_method": "awq"}}
    needed = partial(find_needed, lacking, profile=find_profile("thor"), code=lambda _: "")
    missed = needed({"other": {"config.json": other}})
    assert (missed.families, "fa2_head_128" in missed.names) == (("marlin",), True)
    assert not needed({"same": {"config.json": LLAMA}})


def test_parts_and_families_share_no_name():
    families = set(read_families().names())
    assert families.isdisjoint(part.name for part in read_parts())
    assert families >= {name for part in read_parts() for name in part.families}


@pytest.mark.release
def test_in_the_real_source_each_part_is_kept_for_some_architectures_and_not_for_llama(cache):
    tree = open_source(Index(cache).fetch_sdist("vllm", "0.36.0"), cache).tree
    sources = [path.relative_to(tree).as_posix() for path in tree.glob("csrc/**/*.cu")]
    named = [part for part in read_parts() if part.mentions]
    assert all(any(map(part.source.search, sources)) for part in named)
    registry = (tree / MODELS / "registry.py").read_text()
    owners = re.findall(r'"((?:Ergo|MiniMaxM3Sparse|HYV4)ForCausalLM)":', registry)
    code = partial(read_model_code, tree)
    assert kept("mentions", LLAMA | {"architectures": owners}, code=code) == {part.name for part in named}
    assert kept("mentions", LLAMA, code=code) == set()
    multimodal = re.search(r"(?ms)^_MULTIMODAL_MODELS = .*?^}", registry)[0]
    for name in (f'"{kind}ForCausalLM":' for kind in TEXT_ONLY.split()):
        assert name in registry and name not in multimodal, name
