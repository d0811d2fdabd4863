"""How `verify` grows with the amount of device code: `bench_verify.py LIBRARY PROFILE`.

It verifies the library, and a copy whose device code stands ten times over.
"""

import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile


def repeat_device_code(library: Path, times: int, copy: Path) -> None:
    with library.open("rb") as stream:
        elf = ELFFile(stream)
        header = elf["e_shoff"] + elf.get_section_index(".nv_fatbin") * elf["e_shentsize"]
        code = elf.get_section_by_name(".nv_fatbin").data()
    data = bytearray(library.read_bytes())
    struct.pack_into("<QQ", data, header + 24, len(data), len(code) * times)
    with copy.open("wb") as stream:
        stream.writelines([data, *[code] * times])


def main(library: str, profile: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for times in (1, 10):
            repeat_device_code(Path(library), times, copy := Path(scratch, Path(library).name))
            print(f"{times} times the device code:", flush=True)
            verify = [sys.executable, "-m", "vllm_kiln", "verify", copy, "--profile", profile]
            subprocess.run([sys.executable, Path(__file__).with_name("measure.py"), *verify], stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main(*sys.argv[1:])
