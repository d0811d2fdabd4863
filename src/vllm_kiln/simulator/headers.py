"""The name, type and shape of each of a model's tensors, from the headers of its weights. No weight is read."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm_kiln.models.config import MAX_CONFIG_BYTES
from vllm_kiln.models.hub import silencing_hub
from vllm_kiln.models.weights import add_up_files
from vllm_kiln.simulator.other_files import is_from_hub

Headers = dict[str, Any]


def _read_file(file: Path) -> Headers:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        tensors = dict(json.loads(stream.read(min(length, MAX_CONFIG_BYTES))))
    tensors.pop("__metadata__", None)
    return tensors


def _read_folder(folder: Path) -> Headers:
    files = [file for file in folder.glob("*.safetensors") if file.is_file()]
    # With a shard missing, its layers would pass for unquantised.
    if add_up_files({file.name: file.stat().st_size for file in files}):
        with suppress(ValueError, TypeError, RecursionError):
            return {name: tensor for file in files for name, tensor in _read_file(file).items()}
    return {}


def _fetch(name: str, commit: str) -> Headers:
    from huggingface_hub import get_safetensors_metadata

    # Its errors have no common root.
    with silencing_hub(), suppress(Exception):
        files = get_safetensors_metadata(name, revision=commit).files_metadata.values()
        return {key: asdict(tensor) for file in files for key, tensor in file.tensors.items()}
    return {}


def read_headers(name: str, folder: Path) -> Headers:
    """Read those beside the model's config, or else ask Hugging Face. Give none unless all are at hand."""
    return _read_folder(folder) or (_fetch(name, folder.name) if is_from_hub(name, folder) else {})
