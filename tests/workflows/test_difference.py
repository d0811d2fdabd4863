"""Naming where two wheels differ, on small real libraries."""

import zipfile

import pytest
from support import make_wheel

from vllm_kiln.base.errors import InputError
from vllm_kiln.workflows.difference import MAX_FILES_SHOWN, find_wheel_differences

KERNELS = "__global__ void steady(int* x) { *x = 1; }\n__global__ void edited(int* x) { *x = %d; }"
LIBRARY = "vllm/_C.abi3.so"


@pytest.fixture
def compare(tmp_path_factory):
    def differences(*trees):
        findings = find_wheel_differences(
            *(make_wheel(tmp_path_factory.mktemp("wheel"), "aarch64", tree) for tree in trees)
        )
        assert {(finding.id, finding.severity) for finding in findings} <= {("differs", "error")}
        return {finding.message: finding.evidence for finding in findings}

    return differences


@pytest.fixture(scope="module")
def libraries(arm, tmp_path_factory):
    other = arm.unit("__global__ void other() {}", "sm_110")
    old, new = (arm.unit(KERNELS % value, "sm_110") for value in (2, 3))
    units = {"old": [other, old], "new": [other, new], "fewer": [old], "swapped": [old, other]}
    folder = tmp_path_factory.mktemp("difference")
    return {name: arm.library(folder / name / "lib.so", *objects) for name, objects in units.items()}


@pytest.mark.parametrize(
    ("second", "evidence"),
    [
        ("new", "differs in these kernels: sm_110 _Z6editedPi"),
        ("fewer", "is only in the first wheel: sm_110 _Z5otherv"),
        ("swapped", "in another order or with other padding"),
    ],
)
def test_device_code_is_named_down_to_the_kernel(compare, libraries, second, evidence):
    ((message, (line,)),) = compare({LIBRARY: libraries["old"]}, {LIBRARY: libraries[second]}).items()
    assert message.startswith(f"{LIBRARY} differs in section")
    assert ".nv_fatbin" in message
    assert line.endswith(evidence)


def test_host_sections_headers_and_damage(compare, libraries, tmp_path):
    data = libraries["old"].read_bytes()
    changes = {
        "differs in section .comment.": data.replace(b"GCC: (", b"gcc: ("),
        "differs outside its sections, in its ELF headers or padding.": data + b"\0",
        "differs from byte 1000.": data[:1000],
    }
    for message, changed in changes.items():
        (tmp_path / "changed").write_bytes(changed)
        assert compare({LIBRARY: libraries["old"]}, {LIBRARY: tmp_path / "changed"}) == {f"{LIBRARY} {message}": ()}


def test_text_and_missing_files_are_named_without_the_record(compare):
    first = {"same.py": "1\n", "a.py": "x = 1\ny = 2\n", "short.py": "1\n", "gone.py": ""}
    second = {"same.py": "1\n", "a.py": "x = 1\ny = 2\r\n", "short.py": "1\n2\n", "new.py": "", "newer.py": ""}
    assert compare(first, first) == {}
    assert compare(first, second) == {
        "1 file is only in the first wheel.": ("gone.py",),
        "2 files are only in the second wheel.": ("new.py", "newer.py"),
        "a.py differs from line 2.": (r"first: 'y = 2\n'", r"second: 'y = 2\r\n'"),
        "short.py differs from line 2.": ("first: the file ends", r"second: '2\n'"),
    }


def test_the_output_is_bounded(compare):
    found = compare(
        *({"long": "\n" + "x" * 3_000_000 + ending} | {f"m{n}": ending for n in range(199)} for ending in "ab")
    )
    assert len(found) == MAX_FILES_SHOWN + 1
    assert f"{200 - MAX_FILES_SHOWN} more of the files differ." in found
    assert found["long differs from line 2."] == (f"first: '{'x' * 80}a'", f"second: '{'x' * 80}b'")


def write_zip(path, names=("a", "b"), record="", comment=b"", **attributes):
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.comment = comment
        for name in (*names, "vllm-1.dist-info/RECORD"):
            member = zipfile.ZipInfo(name)
            for key, value in attributes.items():
                setattr(member, key, value)
            wheel.writestr(member, name if name in names else record)
    return path


@pytest.mark.parametrize(
    ("change", "ending"),
    [
        ({"names": ("b", "a")}, "only in the zip's order."),
        ({"date_time": (2020, 1, 1, 0, 0, 0), "external_attr": 0o755 << 16}, "only in the zip's times, modes."),
        ({"compress_type": zipfile.ZIP_DEFLATED}, "only in the zip's compression."),
        ({"comment": b"hello"}, "only in the zip's headers or compressed bytes."),
        ({"record": "a,,\n"}, "RECORD differs from line 1."),
    ],
)
def test_wheels_with_the_same_files_still_differ(tmp_path, change, ending):
    (finding,) = find_wheel_differences(write_zip(tmp_path / "1.whl"), write_zip(tmp_path / "2.whl", **change))
    assert finding.message.endswith(ending)


def test_an_unreadable_wheel_is_refused_by_name(tmp_path):
    good = write_zip(tmp_path / "good.whl")
    (tmp_path / "cut.whl").write_bytes(good.read_bytes()[:-30])
    for name in ("cut.whl", "missing.whl"):
        with pytest.raises(InputError, match=name):
            find_wheel_differences(tmp_path / name, good)
