"""Errors cross from one process to another, as in a program's pool of workers."""

import pickle

import pytest

from vllm_kiln.base.errors import KilnError
from vllm_kiln.base.findings import Finding


@pytest.mark.parametrize("kind", [KilnError, *KilnError.__subclasses__()])
def test_an_error_pickles_whole(kind):
    error = kind("No compiler.", "Fetch one.", [Finding.warning("slow", "It is slow.", "Wait.", ["a line"])])
    error.add_note("In the first cell.")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.message, copy.remedy) == (kind, "No compiler.", "No compiler.", "Fetch one.")
    assert (copy.findings, copy.exit_code, copy.__notes__) == (error.findings, error.exit_code, error.__notes__)
