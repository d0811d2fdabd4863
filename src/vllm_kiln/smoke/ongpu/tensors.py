"""Inputs, and the packed layouts that the kernels read."""

from collections.abc import Sequence

from .harness import Tensor, torch

GROUP = 128
# vLLM's ScalarType id of uint4b8: 4 mantissa bits at bit 8, a bias of 8 at bit 17, IEEE NaNs at bit 50.
UINT4B8 = 4 << 8 | 8 << 17 | 1 << 50
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def normal(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16()


def positive(*shape: int) -> Tensor:
    return torch.rand(shape) + 0.5


def powers_of_two(*shape: int) -> Tensor:
    return 2.0 ** torch.randint(-2, 2, shape)


def unwritten(*shape: int, dtype: object = torch.bfloat16) -> Tensor:
    """An output, filled so that any part that a kernel skips will show."""
    return torch.full(shape, -1 if dtype == torch.int32 else torch.nan, dtype=dtype)


def int32(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def starts(lengths: Sequence[int]) -> Tensor:
    """Where each run begins, and where the last one ends."""
    return int32([0, *lengths]).cumsum(0).int()


def column_major(matrix: Tensor) -> Tensor:
    return matrix.mT.contiguous().mT


def pack_rows(codes: Tensor) -> Tensor:
    """Eight rows of 4-bit codes to a row of int32, the first in the low bits, as GPTQ stores them."""
    shifts = torch.arange(0, 32, 4).view(8, 1)
    return (codes.unflatten(0, (-1, 8)) << shifts).sum(1).int()


def int4_weight(k: int, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """A random GPTQ weight: packed codes, a scale for each group of rows, and the matrix that they stand for."""
    codes, scales = torch.randint(16, (k, n)), (positive(k // GROUP, n) / 64).bfloat16()
    return pack_rows(codes), scales, (codes - 8) * scales.float().repeat_interleave(GROUP, 0)


def marlin_scales(scales: Tensor, fp8_input: bool = False) -> Tensor:
    """Scales in the order in which the threads of a warp read them."""
    tile = (4, 4, 2) if fp8_input else (8, 8, 1)
    return scales.reshape(-1, *tile).transpose(1, 2).reshape(scales.shape)


def fp4_values(packed: Tensor, scales: Tensor) -> Tensor:
    """What bytes of two E2M1 codes stand for, given a scale for each block of a row."""
    table = torch.tensor([sign * magnitude for sign in (1, -1) for magnitude in _FP4_MAGNITUDES])
    values = table[torch.stack((packed & 15, packed >> 4), -1).flatten(-2).long()]
    return values * scales.float().repeat_interleave(values.shape[-1] // scales.shape[-1], -1)


def fp4_matrix(rows: int, columns: int, block: int = 16) -> tuple[Tensor, Tensor, Tensor]:
    """Random codes, block scales and their values. Each block holds a 6, so quantising the values is exact."""
    packed = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    packed[:, :: block // 2] |= 7
    scales = powers_of_two(rows, columns // block)
    return packed, scales, fp4_values(packed, scales)


def swizzle(scales: Tensor) -> Tensor:
    """Block scales in the tensor cores' tiles of 128 rows by 4 columns."""
    rows, columns = scales.shape
    return scales.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3).reshape(rows, columns)


def unswizzle(scales: Tensor) -> Tensor:
    rows, columns = scales.shape
    return scales.reshape(rows // 128, columns // 4, 32, 4, 4).transpose(1, 3).reshape(rows, columns)
