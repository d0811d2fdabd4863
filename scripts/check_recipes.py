"""Give vLLM's own parser the line that `setup` prints for each recipe of a card: `check_recipes.py PYTHON CARD...`.

PYTHON is that of an environment with the profile's release of vLLM. No GPU is needed, and no model is fetched.
A copy of a model that does not fit on the card is tried on eight machines.
"""

import argparse
import json
import subprocess
import sys

import yaml

from vllm_kiln.base.findings import has_errors
from vllm_kiln.base.network import using_network
from vllm_kiln.cache.store import Cache
from vllm_kiln.host.gpu import detect_hardware
from vllm_kiln.models.recipes import FOLDER
from vllm_kiln.pipeline.request import Request
from vllm_kiln.workflows.setup.line import ServeLine, Wanted, write_line
from vllm_kiln.workflows.setup.machine import Machine
from vllm_kiln.workflows.setup.origin import open_origin

_SPREAD = ("--tensor-parallel-size", "8", "--nnodes", "8")
_PARSE = """
import json, shlex, sys
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
vllm.platforms.current_platform = CpuPlatform()
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
lines = json.load(sys.stdin)
refused = 0
for line in lines:
    words = shlex.split(line)
    try:
        ServeSubcommand().validate(parser.parse_args(words[words.index("vllm") + 1 :]))
        print("accepted:", line)
    except (Exception, SystemExit) as error:
        refused += 1
        print("REFUSED:", line, repr(error))
print(f"vLLM {vllm.__version__} accepts {len(lines) - refused} of {len(lines)} lines.")
sys.exit(bool(refused))
"""


def list_lines(card: str) -> list[ServeLine]:
    machine = Machine.describe_from(card, detect_hardware(), None, None, None)
    origin = open_origin(Cache.at(None), Request(machine.profile), machine, None)
    texts = (path.read_text() for path in sorted(origin.tree.glob(f"{FOLDER}/*/*.yaml")))
    recipes = [yaml.safe_load(text) for text in texts if machine.cards[0].in_recipes in text]
    print(f"{len(recipes)} recipes name {machine.cards[0].in_recipes or 'any card'}.", flush=True)
    lines = []
    for recipe in recipes:
        for variant in recipe["variants"].values():
            name = variant.get("model_id", recipe["model"]["model_id"])
            with using_network(False):
                line, findings = write_line(Wanted(name, {"config.json": {}}), machine, origin)
                if has_errors(findings):
                    line, _ = write_line(Wanted(name, {"config.json": {}}, _SPREAD), machine, origin)
            lines.append(line)
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("cards", nargs="+")
    options = parser.parse_args()
    printed = dict.fromkeys(str(line) for card in options.cards for line in list_lines(card))
    sys.exit(subprocess.run([options.python, "-c", _PARSE], input=json.dumps([*printed]), text=True).returncode)
