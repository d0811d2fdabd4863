"""Share out a release's small sources anew: `write_homes.py VERSION`. Every merged unit may then compile again."""

import json
import sys

from vllm_kiln.cache.store import Cache
from vllm_kiln.pipeline.compile.costs import estimate_by_reference, name_unit
from vllm_kiln.pipeline.follow.state import State
from vllm_kiln.pipeline.merge.groups import HOMES, choose_groups
from vllm_kiln.pipeline.planning import planning
from vllm_kiln.pipeline.request import Request

# It compiles the most sources.
PROFILE = "b200"


def main(version: str) -> None:
    with planning(Request(PROFILE, vllm=version), Cache.at(None)) as ready:  # type: ignore[arg-type]
        space = ready.workspace
        configuration = State.model_validate(json.loads(space.state.read_bytes())).configuration
        assert configuration
        costs = estimate_by_reference(configuration.apart.units, space.target.profile, version)
        groups = choose_groups(space.source, configuration.apart, configuration.flags, costs, lambda _: "anywhere")
    HOMES.write_text("\n\n".join("\n".join(map(name_unit, group)) for group in groups) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
