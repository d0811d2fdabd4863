"""A model's files beside its config that a start may need. None holds weights."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from vllm_kiln.base.network import OFFLINE
from vllm_kiln.models.hub import is_model_name, silencing_hub

# These can make it another kind of model: by Sentence Transformers' files, a chat model's architecture embeds.
SETTINGS = ("*_config.json", "modules.json", "config_sentence_transformers.json", "[0-9]_*/config.json")
# With these it turns an image or a sound into what its towers take.
PROCESSOR = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "tekken.json"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.json", "chat_template.jinja"),
)
# Its own code, and the vocabularies that only that code reads.
CODE = ("*.py", "*tiktoken*")


def is_from_hub(name: str, folder: Path) -> bool:
    """Say whether the folder is the model's place in Hugging Face's cache, and more of it may be fetched."""
    return folder.parent.name == "snapshots" and is_model_name(name) and not OFFLINE.get()


@cache
def _fetch(name: str, commit: str, patterns: tuple[str, ...]) -> None:
    from huggingface_hub import snapshot_download

    # Its errors have no common root. The report says what was therefore made up or set aside.
    with silencing_hub(), suppress(Exception):
        snapshot_download(name, revision=commit, allow_patterns=list(patterns))


def list_files(name: str, folder: Path, patterns: Sequence[str]) -> list[Path]:
    """List those beside the model's config, after fetching them if that lies in Hugging Face's cache."""
    if is_from_hub(name, folder):
        _fetch(name, folder.name, tuple(patterns))
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})
