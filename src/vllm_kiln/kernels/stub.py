"""Device code in place of kernels that were left out. A launch stops with a message, whether or not the host checks."""

import re

# Part of the message, and how a stub is recognised.
MARK = b"was made by vllm-kiln for other models"
_MESSAGE = b"This vLLM wheel %b. Retarget or build it again without --for-model, or with this model too." % MARK
_HEADER = re.compile(rb"(?m)^\.(?:version|target|address_size) .*")
# The host code registers each variable, and the runtime looks it up when it loads the unit.
_VARIABLE = re.compile(rb"(?m)^(?:\.(?:visible|weak) +)?\.(?:global|const) [^;=]*")
_KERNEL = re.compile(rb"(?m)^(?:\.(?:visible|weak) +)?\.entry\s+[\w$]+\s*\([^()]*\)")
_ASSERT_FAIL = b".extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);"
# One thread reports, or the message would be printed thousands of times.
_BODY = b"""
{
.reg .pred %%other;
.reg .b32 %%index, %%any;
.reg .b64 %%text, %%place;
mov.b32 %%any, 0;
%b
setp.ne.b32 %%other, %%any, 0;
@%%other ret;
cvta.global.u64 %%text, kiln_message;
cvta.global.u64 %%place, kiln_place;
call __assertfail, (%%text, %%place, 0, %%place, 1);
ret;
}""" % b"\n".join(
    b"mov.b32 %%index, %%%b.%c; or.b32 %%any, %%any, %%index;" % (name, axis)
    for name in (b"tid", b"ctaid")
    for axis in b"xyz"
)


def _declare_string(name: bytes, text: bytes) -> bytes:
    return b".global .b8 %b[] = {%b, 0};" % (name, b", ".join(b"%d" % byte for byte in text))


def make_stub_ptx(ptx: bytes) -> bytes:
    """Keep the kernels and variables, and replace each kernel's body by a failing device-side assertion."""
    variables = (declaration + b";" for declaration in _VARIABLE.findall(ptx))
    strings = (_declare_string(b"kiln_message", _MESSAGE), _declare_string(b"kiln_place", b"vllm-kiln"))
    kernels = (signature + _BODY for signature in dict.fromkeys(_KERNEL.findall(ptx)))
    return b"\n".join((*_HEADER.findall(ptx), _ASSERT_FAIL, *variables, *strings, *kernels, b""))
