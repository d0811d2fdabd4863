"""A tool that passes its limit of time or memory is stopped."""

import pytest
from support import PATIENCE_SECONDS

from vllm_kiln.base.process import MemoryLimitError, make_environment, supervise_within

FOREVER = ["sleep", str(10 * PATIENCE_SECONDS)]


def test_each_limit_has_an_outcome_of_its_own(tmp_path):
    with (tmp_path / "log").open("wb") as log:
        assert supervise_within(PATIENCE_SECONDS, ["false"], log, make_environment(), memory_mib=1000) == 1
        assert supervise_within(0, FOREVER, log, make_environment()) is None
        with pytest.raises(MemoryLimitError):
            supervise_within(PATIENCE_SECONDS, FOREVER, log, make_environment(), memory_mib=-1)
