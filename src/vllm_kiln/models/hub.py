"""A model's config files, from a folder or by its name on Hugging Face. No weights are fetched."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from logging import CRITICAL
from pathlib import Path

from vllm_kiln.base.errors import BuildError, InputError, KilnError
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.network import OFFLINE
from vllm_kiln.models.config import (
    CONFIG,
    MODELOPT_SIDECAR,
    SIDECARS,
    UNSEEN,
    ModelFiles,
    list_stated_settings,
    read_model_files,
)

# huggingface_hub is imported late throughout, since that takes a quarter of a second.

_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_FILE_ENDINGS = (".json", ".safetensors")
# Path() makes one slash of two.
_PAGE = re.compile(rf"https?:/+(?:huggingface|hf)\.co/(?P<name>{_NAME.pattern})")
_OR_FOLDER = "or give the model's folder"


def is_model_name(text: str) -> bool:
    """Say whether it has the form of a name on Hugging Face, such as gpt2 or Qwen/Qwen3-8B."""
    return bool(_NAME.fullmatch(text)) and not text.lower().endswith(_FILE_ENDINGS)


@contextmanager
def silencing_hub() -> Iterator[None]:
    from huggingface_hub.utils import logging
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    level = logging.get_verbosity()
    had_bars = not are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):
        logging.set_verbosity(CRITICAL)
        disable_progress_bars()
        try:
            yield
        finally:
            logging.set_verbosity(level)
            if had_bars:
                enable_progress_bars()


def _is_offline() -> bool:
    from huggingface_hub import constants

    return OFFLINE.get() or constants.HF_HUB_OFFLINE


def _find_status(error: BaseException) -> int | None:
    """Find the HTTP status behind an error. The library reports most as a file that its cache lacks."""
    answers = (getattr(raised, "response", None) for raised in (error, error.__cause__))
    return next((answer.status_code for answer in answers if answer is not None), None)


def _explain(error: Exception, name: str, file: str) -> KilnError:
    from huggingface_hub import errors

    unknown = f"'{name}' is not a file or folder here"
    status = _find_status(error)
    token = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.HFValidationError):
        return InputError(f"{unknown}, nor a valid name on Hugging Face.", "Write it like Qwen/Qwen3-8B.")
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{name} is gated on Hugging Face.", f"Accept its terms on its page there, then {token}.")
    if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
        return InputError(
            f"{name} on Hugging Face has no {file}.",
            "Choose a copy in the format of Transformers, or leave it out for a whole wheel.",
        )
    if file == CONFIG and status in (401, 403, 404):
        message = f"{unknown}, and Hugging Face has no such model, or does not let you read it (HTTP {status})."
        return InputError(message, f"Check the name. For a private model, {token}.")
    if isinstance(error, OSError) and error.filename:
        return InputError(f"{error}.", "Set HF_HOME to a folder that you can write to.")
    cause = f"HTTP {status}" if status else str(error.__cause__ or error).partition("\n")[0][:200].rstrip(".")
    message = f"The {file} of {name} could not be fetched from Hugging Face ({cause})."
    return BuildError(message, f"Check the network, its proxy and HF_ENDPOINT and try again, {_OR_FOLDER}.")


def _fetch_sidecar(name: str, file: str, commit: str) -> bool:
    """Fetch the file if the model has it, and say whether that is now known."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    # The cache also remembers which files a commit lacks.
    is_known = try_to_load_from_cache(name, file, revision=commit) is not None
    if is_known or _is_offline():
        return is_known
    try:
        hf_hub_download(name, file, revision=commit)
    except Exception as error:
        if _find_status(error) == 404:
            return True
        if isinstance(error, errors.LocalEntryNotFoundError) and not _find_status(error):
            return False
        raise _explain(error, name, file) from None
    return True


def _fetch_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        # hf_hub_download makes a request for its user agent even with local_files_only.
        config = try_to_load_from_cache(name, CONFIG) if _is_offline() else hf_hub_download(name, CONFIG)
    # Its errors have no common root, and those of its HTTP client differ from release to release.
    except Exception as error:
        raise _explain(error, name, CONFIG) from None
    if not isinstance(config, str):
        switch = "--offline" if OFFLINE.get() else "HF_HUB_OFFLINE"
        message = f"'{name}' is neither a path here nor in Hugging Face's cache, and {switch} forbids fetching it."
        raise BuildError(message, f"Run once without {switch}, {_OR_FOLDER}.")
    return Path(config)


def _locate(model: str | Path) -> tuple[Path, bool]:
    """Find the config, and say whether all its sidecars are known. A path that exists wins over a name."""
    path = expand_user(model)
    if not (text := str(model).strip()):
        raise InputError("The model's name is empty.", f"Give its name on Hugging Face, {_OR_FOLDER}.")
    if page := _PAGE.match(text):
        raise InputError(f"{text} is the address of a page.", f"Give the model's name: {page['name']}.")
    if not is_model_name(text) or path.exists():
        return path, True
    with silencing_hub():
        config = _fetch_config(text)
        # Only ModelOpt's file can add to what the config states. `all` gives up after the first that goes unanswered.
        sidecars = [MODELOPT_SIDECAR] if list_stated_settings(read_model_files(config)[CONFIG]) else SIDECARS
        return config, all(_fetch_sidecar(text, file, config.parent.name) for file in sidecars)


def locate_config(model: str | Path) -> Path:
    return _locate(model)[0]


def name_for_serving(model: str) -> str:
    """Name it as `vllm serve` takes it from any folder: a path is absolute, and a config's is that of its folder."""
    path = expand_user(model)
    return str((path.parent if path.name == CONFIG else path).absolute()) if path.exists() else model.strip()


def list_file_sizes(model: str) -> dict[str, int]:
    """List the bytes of each file beside a model's config. The list is empty if Hugging Face does not give it."""
    if (path := expand_user(model)).exists():
        return {file.name: file.stat().st_size for file in path.iterdir() if file.is_file()}
    from huggingface_hub import HfApi

    # Its errors have no common root, and a mirror may serve the files alone.
    with silencing_hub(), suppress(Exception):
        entries = () if _is_offline() else HfApi().list_repo_tree(model)
        return {entry.path: getattr(entry, "size", 0) for entry in entries}
    return {}


def _read_model(name: str) -> ModelFiles:
    config, has_sidecars = _locate(name)
    return read_model_files(config) | ({} if has_sidecars else {UNSEEN: {}})


def read_models(models: Iterable[str | Path]) -> dict[str, ModelFiles]:
    """Read the files of each MODEL, by the name or path that was given."""
    return {name: _read_model(name) for name in dict.fromkeys(map(str, models))}
