"""Loads libraries in the target's Python and prints which ops have a CUDA kernel. It needs only torch."""

import ctypes
import importlib
import json
import os
import sys


def main(request: dict[str, list[str]]) -> None:
    torch = importlib.import_module("torch")
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    libc.dlerror.restype = ctypes.c_char_p
    # Lazily, which ctypes.CDLL cannot do: the driver's stub defines nothing.
    failures = [
        libc.dlerror().decode(errors="replace")
        for path in request["libraries"]
        if not libc.dlopen(os.fsencode(path), os.RTLD_LAZY)
    ]
    known = set(torch._C._dispatch_get_all_op_names())
    cuda = [op for op in request["ops"] if op in known and torch._C._dispatch_has_kernel_for_dispatch_key(op, "CUDA")]
    sys.stdout.write("\n" + json.dumps({"failures": failures, "cuda": cuda}) + "\n")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
