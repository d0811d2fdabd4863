"""The files beside a model's config, as a rehearsal reads and copies them."""

import json

import pytest
from support import write_files, write_header

from vllm_kiln.simulator.models import open_models


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path / "model", {"config.json": '{"model_type": "toy", "text_config": {"model_type": "llama"}}'})
    return tmp_path / "model"


def test_headers_are_given_only_if_every_shard_has_one(folder):
    write_header(folder / "model-00001-of-00002.safetensors", {"first": "I32"})
    assert open_models([folder])[0].headers is None
    for damaged in (b"version https://git-lfs", b"\xff" * 2000, b"\x01" + bytes(7) + b"1" * 2000):
        (folder / "model-00002-of-00002.safetensors").write_bytes(damaged)
        assert open_models([folder])[0].headers is None
    write_header(folder / "model-00002-of-00002.safetensors", {"second": "BF16"})
    headers = open_models([folder])[0].headers
    assert {name: tensor["dtype"] for name, tensor in headers.items()} == {"first": "I32", "second": "BF16"}


def test_settings_are_copied_so_that_no_write_reaches_the_users_files(folder, tmp_path):
    settings = {"tokenizer_config.json": "{}", "1_Pooling/config.json": "{}"}
    write_files(folder, settings | {"mine.py": "", "model.safetensors": ""})
    open_models([folder])[0].write(short := tmp_path / "short", 0)
    assert {str(file.relative_to(short)) for file in short.rglob("*.*")} == {"config.json", *settings}
    write_files(short, dict.fromkeys(settings, "made up"))
    assert {name: (folder / name).read_text() for name in settings} == settings


def test_a_language_part_that_states_no_count_of_layers_is_cut_down_too(folder, tmp_path):
    assert open_models([folder])[0].write(tmp_path / "short", 4, count=32) == 4
    assert json.loads((tmp_path / "short/config.json").read_text())["text_config"]["num_hidden_layers"] == 4
