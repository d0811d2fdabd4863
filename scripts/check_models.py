"""Rehearse real models, and check that `--for-model` keeps what they launch: `check_models.py WHEEL CARD MODEL...`.

Each model starts with no options and, if its recipe gives it any on that card, with those too. Its size does not
count. The exit code is 1 if a build for a model would lack a kernel that the model launched.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from vllm_kiln.base.errors import KilnError
from vllm_kiln.cache.store import Cache
from vllm_kiln.cli.output import print_findings, reporting
from vllm_kiln.host.gpu import detect_hardware
from vllm_kiln.models.architectures import read_model_code
from vllm_kiln.models.fit import choose_families, choose_parts
from vllm_kiln.pipeline.request import Request
from vllm_kiln.policy.known import unmangle
from vllm_kiln.policy.parts import LeftOut
from vllm_kiln.records.rehearsal import Launch
from vllm_kiln.simulator.models import Model, find_draft, open_models
from vllm_kiln.simulator.run import Setting, rehearse
from vllm_kiln.sources.official import fetch_named_wheel
from vllm_kiln.workflows.setup.line import open_wanted, write_line
from vllm_kiln.workflows.setup.machine import Machine
from vllm_kiln.workflows.setup.origin import Origin, open_origin

_AMPLE_GIB = 10_000


def list_starts(name: str, machine: Machine, origin: Origin) -> Iterator[Model]:
    [plain] = open_models([name])
    yield plain
    line, _ = write_line(open_wanted(name, ()), machine, origin)
    # Parsers and limits choose no kernel.
    if line.recipe and (line.variables or line.options.matching("backend|dtype|config|cache|quantization|mode$")):
        options = line.options
        try:
            find_draft(json.loads(options.get("speculative-config") or "{}"))
        except KilnError as error:
            print(f"{name} starts without its recipe's draft. {error.message}", file=sys.stderr)
            options = options.without(options.matching("speculative-config"))
        yield replace(plain, name=f"{name} by its recipe", serve_options=options.words, variables=line.variables)


def is_dropped(kernel: Launch, left_out: LeftOut, sources: dict[str, str]) -> bool:
    """Some parts are known by their sources alone, so a kernel is looked for in those too."""
    if not kernel.library.startswith("vllm/"):
        return False
    word = re.compile(rf"\b{re.escape(unmangle(kernel.name))}\b")
    homes = [path for path, text in sources.items() if word.search(text)]
    is_in_dropped_sources = bool(homes) and all(left_out.has_source(kernel.family, path) for path in homes)
    return is_in_dropped_sources or bool(left_out.narrow_to_kernel(kernel.family, kernel.name))


def check(options: argparse.Namespace) -> bool:
    cache = Cache.at(None)
    machine = Machine.describe_from(options.card, detect_hardware(), options.driver_cuda, 1, _AMPLE_GIB)
    profile = machine.profile
    origin = open_origin(cache, Request(profile), machine, None)
    models = [model for name in options.models for model in list_starts(name, machine, origin)]
    wheel = fetch_named_wheel(cache, options.wheel, profile.cpu)
    report = rehearse(cache, wheel, Setting(profile, machine.driver, options.eager), models)
    if options.report:
        options.report.write_text(report.model_dump_json())
    print_findings(finding for finding in report.findings if finding.severity != "note" and finding.id != "ptx-jit")
    sources = {str(path): path.read_text(errors="replace") for path in origin.tree.glob("csrc/**/*.cu")}
    is_sound = True
    for model in models:
        result = report.models[model.name]
        files = {model.name: model.files}
        # No build is made for a model that vLLM cannot run.
        left_out = LeftOut()
        if result.verdict != "fails":
            families, _ = choose_families(files, profile, vllm=origin.version)
            left_out = choose_parts(files, profile, families, partial(read_model_code, origin.tree))
        dropped = {unmangle(kernel.name) for kernel in result.kernels if is_dropped(kernel, left_out, sources)}
        print(f"{result.verdict:10}{model.name}", *(["; --for-model drops", *sorted(dropped)] if dropped else []))
        is_sound &= not dropped
    print(dict(Counter(result.verdict for result in report.models.values())))
    return is_sound


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel")
    parser.add_argument("card")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--driver-cuda")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--report", type=Path, help="Write the rehearsal there, as JSON.")
    with reporting():
        sys.exit(not check(parser.parse_args()))
