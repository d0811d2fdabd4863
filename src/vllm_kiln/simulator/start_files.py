"""The files with which one start is made, as vLLM asks for them."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from vllm_kiln.simulator.engine import Table
from vllm_kiln.simulator.models import Model, find_draft
from vllm_kiln.simulator.other_files import CODE, PROCESSOR
from vllm_kiln.simulator.shrink import count_fewest_layers, renumber

_TOWER_KEY = re.compile(r"vision|visual|audio|image|num_mel_bins|thinker")


class StartFiles:
    """This writes the whole model at once, and the short one when vLLM has said what the model is."""

    def __init__(self, model: Model, folder: Path, as_given: bool) -> None:
        self.whole = folder / "whole"
        self._model = model
        self._folder = folder
        self._as_given = as_given
        self.layers: int | None = None
        self.draft: Model | None = None
        self._is_trusted = False
        self._renumber: Callable[[Table], Table] = dict
        model.write(self.whole, None)
        # For some models, vLLM asks the processor as soon as it reads the config.
        if any(map(_TOWER_KEY.search, model.files["config.json"])):
            model.copy_files(self.whole, PROCESSOR)

    def _write(self, model: Model, name: str, fewest: int | None, count: int | None = None) -> tuple[Path, int | None]:
        folder = self._folder / name
        layers = model.write(folder, None if self._as_given else fewest, count)
        if self._is_trusted:
            model.copy_files(folder, CODE)
        return folder, layers

    def reply(self, question: Table) -> Table:
        match question:
            case {"trusts_code": True}:
                return self._bring_code()
            case {"headers_of": folder}:
                model = self.draft if self.draft and Path(folder).name == "draft" else self._model
                return {"headers": model.headers and self._renumber(model.headers)}
        return self._write_short(question)

    def _bring_code(self) -> Table:
        """Only now, since parts of vLLM have run a model's code without being allowed to."""
        self._is_trusted = True
        self._model.copy_files(self.whole, CODE)
        return {"has_code": self._model.has_its_code_in(self.whole)}

    def _write_short(self, reading: Table) -> Table:
        self.draft = find_draft(reading["speculation"])
        draft_config = self.draft.files["config.json"] if self.draft else {}
        fewest = count_fewest_layers(reading["layer_types"], reading["speculation"].get("method"), draft_config)
        folder, self.layers = self._write(self._model, "model", fewest, reading["layers"])
        if reading["speculation"] and not self.draft and self.layers and reading["layers"]:
            self._renumber = partial(renumber, count=reading["layers"], kept=self.layers)
            for file in map(folder.joinpath, self._model.files):
                file.write_text(json.dumps(self._renumber(json.loads(file.read_text()))))
        if reading["needs_processor"]:
            self._model.copy_files(folder, PROCESSOR)
        # A draft that reads its target's layers counts on all of its own.
        is_tied = count_fewest_layers(None, None, draft_config) > count_fewest_layers(None, None, {})
        draft = self._write(self.draft, "draft", None if is_tied else 0)[0] if self.draft else None
        return {"model": folder, "draft": draft}
