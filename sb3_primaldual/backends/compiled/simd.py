"""A vector of floats for numba kernels, since its auto-vectoriser does not keep a matrix tile in registers.

LLVM maps the vector to whatever the processor has. Kernels inline this file.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

# Four vectors must fit in the registers, with room to spare.
LANES = (
    64 if "+avx512f" in (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES) else 16
)

FLOATS = ir.VectorType(ir.FloatType(), LANES)
INT32 = ir.IntType(32)
FLOAT_ALIGNMENT = 4
TILE = 8  # the side of a square that is transposed in registers


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


vector = VectorType()


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _call(builder: Any, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(function, args, fastmath=fastmath)


def _repeat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(INT32, LANES), None))


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any, Any]:
    """Return a pointer to ``matrix[row, column]``, whether a whole vector fits in the row from there, and which lanes do."""
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    pointer = cgutils.get_item_pointer(context, builder, signature.args[0], matrix, args[1:3])
    left = builder.trunc(builder.sub(builder.extract_value(matrix.shape, 1), args[2]), INT32)
    inside = builder.icmp_signed("<", ir.Constant(ir.VectorType(INT32, LANES), list(range(LANES))), _repeat(builder, left))
    return builder.bitcast(pointer, FLOATS.as_pointer()), builder.icmp_signed(">=", left, INT32(LANES)), inside


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """``matrix[row, column:column + LANES]`` of a C-ordered float32 matrix, with zeros past the end of the row."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, fits, inside = _locate(context, builder, signature, args)
        result = cgutils.alloca_once(builder, FLOATS)
        with builder.if_else(fits) as (whole, part):
            with whole:
                builder.store(builder.load(pointer, align=FLOAT_ALIGNMENT), result)
            with part:
                name = f"llvm.masked.load.v{LANES}f32.p0"
                builder.store(_call(builder, name, FLOATS, pointer, INT32(FLOAT_ALIGNMENT), inside, FLOATS(None)), result)
        return builder.load(result)

    return vector(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """The reverse of ``load``: lanes past the end of the row are dropped."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, fits, inside = _locate(context, builder, signature, args)
        with builder.if_else(fits) as (whole, part):
            with whole:
                builder.store(args[3], pointer, align=FLOAT_ALIGNMENT)
            with part:
                _call(
                    builder,
                    f"llvm.masked.store.v{LANES}f32.p0",
                    ir.VoidType(),
                    args[3],
                    pointer,
                    INT32(FLOAT_ALIGNMENT),
                    inside,
                )

    return types.void(matrix, types.intp, types.intp, vector), generate


@intrinsic
def repeat(_: Any, scalar: Any) -> Any:
    """A vector with ``scalar`` in every lane."""
    return vector(types.float32), lambda context, builder, signature, args: _repeat(builder, args[0])


@intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return _call(builder, name, ir.FloatType(), ir.FloatType()(-0.0), args[0], fastmath=("reassoc",))

    return types.float32(vector), generate


@intrinsic
def transpose_tile(_: Any, matrix: Any, row: Any, column: Any, out: Any) -> Any:
    """Write the square of ``matrix`` from ``[row, column]`` to ``out`` from ``[column, row]``, transposed. It must fit."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def rows_of(index: int, top: Any, left: Any) -> list[Any]:
            kind = signature.args[index]
            array = context.make_array(kind)(context, builder, args[index])
            starts = ([builder.add(top, top.type(i)), left] for i in range(TILE))
            pointers = (cgutils.get_item_pointer(context, builder, kind, array, start) for start in starts)
            return [builder.bitcast(pointer, ir.VectorType(ir.FloatType(), TILE).as_pointer()) for pointer in pointers]

        rows, half = [builder.load(pointer, align=FLOAT_ALIGNMENT) for pointer in rows_of(0, args[1], args[2])], TILE // 2
        zips = [ir.VectorType(INT32, TILE)([start + i // 2 + i % 2 * TILE for i in range(TILE)]) for start in (0, half)]
        for _ in range(half.bit_length()):  # each interleaving moves one bit of the row's number into the column's
            rows = [builder.shuffle_vector(rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
        for value, pointer in zip(rows, rows_of(3, args[2], args[1]), strict=True):
            builder.store(value, pointer, align=FLOAT_ALIGNMENT)

    return types.void(matrix, types.intp, types.intp, out), generate


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """An integer address as a pointer, for ``numba.carray``."""
    pointer = types.CPointer(types.float32)
    return pointer(types.int64), lambda context, builder, _, args: builder.inttoptr(args[0], context.get_value_type(pointer))


def _define(python_operator: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return vector(vector, vector), lambda context, builder, _, args: getattr(builder, instruction)(
            *args, flags=["contract"]
        )

    @overload(python_operator)
    def choose(left: Any, right: Any) -> Any:
        def on_vectors(left: Any, right: Any) -> Any:
            return apply(left, right)

        return on_vectors if left == right == vector else None


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
