"""The files with which a model turns an image or a sound into what its towers take. None is code, or weights."""

from contextlib import suppress
from pathlib import Path

from vllm_kiln.base.network import OFFLINE
from vllm_kiln.models.hub import is_model_name

_PATTERNS = (
    *("*processor_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.json", "chat_template.jinja"),
)


def _fetch(name: str, commit: str) -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    # Its errors have no common root. Files that do not come are made up, and the report says so.
    with suppress(Exception):
        snapshot_download(name, revision=commit, allow_patterns=list(_PATTERNS), tqdm_class=Silent)


def list_processor_files(name: str, folder: Path) -> list[Path]:
    """List those beside the model's config, after fetching them if that lies in Hugging Face's cache."""
    if folder.parent.name == "snapshots" and is_model_name(name) and not OFFLINE.get():
        _fetch(name, folder.name)
    return [file for pattern in _PATTERNS for file in folder.glob(pattern) if file.is_file()]
