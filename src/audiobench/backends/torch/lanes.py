"""A vector of floats for Numba, whose own vectoriser gives up on loops with as many streams as an FFT's.

Nothing here checks bounds.
"""

import operator
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# An AVX-512 register, or else an AVX2 one, which LLVM splits where registers are narrower. Numba's cache is by CPU.
LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
MANTISSA_BITS = 23  # of a float32
ROOT_HALF_BITS = 0x3F3504F3

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDICES = ir.VectorType(ir.IntType(32), LANES)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("audiobench.Lanes")


_lanes = _Lanes()
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [at]), _VECTOR.as_pointer())


@intrinsic
def load(typing: Any, array: Any, at: Any) -> Any:
    """Give `array[at : at + LANES]`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature.args[0], *arguments), align=4)

    return _lanes(array, types.intp), build


@intrinsic
def store(typing: Any, array: Any, at: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature.args[0], *arguments[:2]), align=4)

    return types.void(array, types.intp, _lanes), build


@intrinsic
def spread(typing: Any, value: Any) -> Any:
    """Put `value` in every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _INDICES(None))

    return _lanes(types.float32), build


@intrinsic
def store_transposed(typing: Any, out: Any, to: Any, array: Any, at: Any, stride: Any, scale: Any) -> Any:
    """Store the square whose row `r` is `scale * array[at + r * stride :]`, column by column, from `out[to]` on."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def address(array: int, step: Any, times: int) -> Any:
            at = builder.add(arguments[array + 1], builder.mul(step, step.type(times)))
            return _address(context, builder, signature.args[array], arguments[array], at)

        rows = [builder.load(address(2, arguments[4], row), align=4) for row in range(LANES)]
        rows = [builder.fmul(row, arguments[5]) for row in rows]
        half = LANES // 2
        zips = [_INDICES([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
        for _ in range(LANES.bit_length() - 1):
            rows = [builder.shuffle_vector(rows[row], rows[row + half], order) for row in range(half) for order in zips]
        for column, values in enumerate(rows):
            builder.store(values, address(0, arguments[4].type(LANES), column), align=4)

    return types.void(out, types.intp, array, types.intp, types.intp, _lanes), build


@intrinsic
def at_least(typing: Any, values: Any, least: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments), arguments[1], arguments[0])

    return _lanes(_lanes, _lanes), build


@intrinsic
def split_power(typing: Any, values: Any) -> Any:
    """Split positive, normal floats into `m * 2**e`, with `m` from the root of a half to that of two."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], _INDICES)
        shift = _INDICES([MANTISSA_BITS] * LANES)
        exponent = builder.ashr(builder.sub(bits, _INDICES([ROOT_HALF_BITS] * LANES)), shift)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), _VECTOR)
        return context.make_tuple(builder, signature.return_type, [mantissa, builder.sitofp(exponent, _VECTOR)])

    return types.UniTuple(_lanes, 2)(_lanes), build


def _define(function: Any, instruction: str) -> None:
    @type_callable(function)
    def typer(context: Any) -> Any:
        return lambda left, right: _lanes if left == right == _lanes else None

    @lower_builtin(function, _Lanes, _Lanes)
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=("contract",))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)
