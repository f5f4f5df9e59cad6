"""A vector of floats for numba kernels, since its auto-vectoriser does not keep a matrix tile in registers.

LLVM maps the vector to whatever the processor has. Kernels inline this file.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

# Six vectors must fit in the registers.
LANES = (
    64 if "+avx512f" in (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES) else 16
)

FLOATS = ir.VectorType(ir.FloatType(), LANES)
INT32 = ir.IntType(32)
FLOAT_ALIGNMENT = 4
LINE = 64  # bytes in a cache line
TILE = 8  # the side of a square that is transposed in registers
# Each round of the transposition mixes row i with row i + 4. Only the first crosses the halves of a register, which is slow.
SHUFFLES = (
    ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
    *[([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15])] * 2,
)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


vector = VectorType()
# One type for every matrix, be it padded or transposed, so that each function is compiled once.
strided = types.Array(types.float32, 2, "A")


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


def _pointer(builder: Any, matrix: Any, row: Any, column: Any, kind: Any) -> Any:
    """``matrix[row, column]`` as a pointer to ``kind``. The items of a row must be adjacent."""
    start = cgutils.pointer_add(builder, matrix.data, builder.mul(row, builder.extract_value(matrix.strides, 0)))
    return builder.bitcast(builder.gep(start, [column]), kind.as_pointer())


def _first_lanes(builder: Any, count: Any) -> Any:
    numbers = ir.Constant(ir.VectorType(INT32, LANES), list(range(LANES)))
    return builder.icmp_signed("<", numbers, _repeat(builder, builder.trunc(count, INT32)))


def _read(builder: Any, pointer: Any, mask: Any) -> Any:
    if mask is None:
        return builder.load(pointer, align=FLOAT_ALIGNMENT)
    return _call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, pointer, INT32(FLOAT_ALIGNMENT), mask, FLOATS(None))


def _write(builder: Any, pointer: Any, mask: Any, value: Any) -> None:
    if mask is None:
        builder.store(value, pointer, align=FLOAT_ALIGNMENT)
    else:
        _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, pointer, INT32(FLOAT_ALIGNMENT), mask)


def _total(builder: Any, value: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return _call(builder, name, ir.FloatType(), ir.FloatType()(-0.0), value, fastmath=("reassoc",))


def _whole_or_part(context: Any, builder: Any, signature: Any, args: Any) -> Iterator[tuple[Any, Any]]:
    """Branch on whether a vector fits in the row from ``matrix[row, column]``. Yield the pointer and mask in each branch."""
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    pointer = _pointer(builder, matrix, args[1], args[2], FLOATS)
    left = builder.sub(builder.extract_value(matrix.shape, 1), args[2])
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), likely=True) as (whole, part):
        with whole:
            yield pointer, None
        with part:
            yield pointer, _first_lanes(builder, left)


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """``matrix[row, column:column + LANES]`` of a float32 matrix, with zeros past the end of the row."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = cgutils.alloca_once(builder, FLOATS)
        for pointer, mask in _whole_or_part(context, builder, signature, args):
            builder.store(_read(builder, pointer, mask), result)
        return builder.load(result)

    return vector(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """The reverse of ``load``: lanes past the end of the row are dropped."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for pointer, mask in _whole_or_part(context, builder, signature, args):
            _write(builder, pointer, mask, args[3])

    return types.void(matrix, types.intp, types.intp, vector), generate


@intrinsic
def repeat(_: Any, scalar: Any) -> Any:
    """A vector with ``scalar`` in every lane."""
    return vector(types.float32), lambda context, builder, signature, args: _repeat(builder, args[0])


@intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes."""
    return types.float32(vector), lambda context, builder, signature, args: _total(builder, args[0])


@intrinsic
def transpose_tile(_: Any, matrix: Any, row: Any, column: Any, out: Any, out_column: Any) -> Any:
    """Transpose the square of ``matrix`` at ``[row, column]`` into ``out`` at ``[column, out_column]``. It must fit."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def rows_of(index: int, top: Any, left: Any) -> list[Any]:
            array = context.make_array(signature.args[index])(context, builder, args[index])
            kind = ir.VectorType(ir.FloatType(), TILE)
            return [_pointer(builder, array, builder.add(top, top.type(i)), left, kind) for i in range(TILE)]

        rows = [builder.load(pointer, align=FLOAT_ALIGNMENT) for pointer in rows_of(0, args[1], args[2])]
        for both in SHUFFLES:
            pairs = zip(rows[: TILE // 2], rows[TILE // 2 :], strict=True)
            rows = [builder.shuffle_vector(*pair, ir.VectorType(INT32, TILE)(lanes)) for pair in pairs for lanes in both]
        for value, pointer in zip(rows, rows_of(3, args[2], args[4]), strict=True):
            builder.store(value, pointer, align=FLOAT_ALIGNMENT)

    return types.void(matrix, types.intp, types.intp, out, types.intp), generate


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """An integer address as a pointer, for ``numba.carray``."""
    pointer = types.CPointer(types.float32)
    return pointer(types.int64), lambda context, builder, _, args: builder.inttoptr(args[0], context.get_value_type(pointer))


def _matrix(context: Any, builder: Any, data: Any, sizes: Any, owner: Any) -> Any:
    n_rows, n_columns, stride = sizes
    matrix, item = context.make_array(strided)(context, builder), stride.type(4)
    data, strides = builder.bitcast(data, matrix.data.type), [builder.mul(stride, item), item]
    context.populate_array(matrix, data=data, shape=[n_rows, n_columns], strides=strides, itemsize=item, meminfo=owner)
    return matrix._getvalue()


@intrinsic
def matrix_at(_: Any, address: Any, n_rows: Any, n_columns: Any, stride: Any) -> Any:
    """A view of the memory at ``address``, with rows that start ``stride`` floats apart."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _matrix(context, builder, builder.inttoptr(args[0], cgutils.voidptr_t), args[1:], None)

    return strided(types.int64, types.intp, types.intp, types.intp), generate


@intrinsic
def new_matrix(_: Any, n_rows: Any, n_columns: Any, stride: Any) -> Any:
    """Like ``matrix_at``, in uninitialised memory of its own, which starts on a cache line."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        owner = context.nrt.meminfo_alloc_aligned(builder, builder.mul(builder.mul(args[0], args[2]), args[0].type(4)), LINE)
        return _matrix(context, builder, context.nrt.meminfo_data(builder, owner), args, owner)

    return strided(types.intp, types.intp, types.intp), generate


class Lanes:
    """A vector while a formula is traced: its operators emit instructions. Numbers stand for vectors of that number."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _operand(self, other: Lanes | float) -> Any:
        return other.value if isinstance(other, Lanes) else FLOATS([float(other)] * LANES)

    def _emit(self, instruction: str, left: Lanes | float, right: Lanes | float) -> Lanes:
        value = getattr(self.builder, instruction)(self._operand(left), self._operand(right), flags=["contract"])
        return Lanes(self.builder, value)

    def __add__(self, other: Lanes | float) -> Lanes:
        return self._emit("fadd", self, other)

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self._emit("fsub", self, other)

    def __rsub__(self, other: float) -> Lanes:
        return self._emit("fsub", other, self)

    def __mul__(self, other: Lanes | float) -> Lanes:
        return self._emit("fmul", self, other)

    def __truediv__(self, other: Lanes | float) -> Lanes:
        return self._emit("fdiv", self, other)

    def __rtruediv__(self, other: float) -> Lanes:
        return self._emit("fdiv", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __abs__(self) -> Lanes:
        return Lanes(self.builder, _call(self.builder, f"llvm.fabs.v{LANES}f32", FLOATS, self.value))

    def where(self, comparison: str, limit: float, then: Lanes | float, otherwise: Lanes | float) -> Lanes:
        """``then if self <comparison> limit else otherwise``. NaN takes ``otherwise``."""
        holds = self.builder.fcmp_ordered(comparison, self.value, self._operand(limit), flags=["contract"])
        return Lanes(self.builder, self.builder.select(holds, self._operand(then), self._operand(otherwise)))

    def shift_bits(self, places: int) -> Lanes:
        """The floats whose bits are these, moved left."""
        integers = ir.VectorType(INT32, LANES)
        shifted = self.builder.shl(self.builder.bitcast(self.value, integers), integers([places] * LANES))
        return Lanes(self.builder, self.builder.bitcast(shifted, FLOATS))


def sweep(*formulas: Callable[..., tuple[Lanes | None, ...]], n_sums: int = 0) -> Any:
    """Make an intrinsic of ``(choice, matrices, row, numbers)`` that runs the chosen formula along a row of the matrices.

    A formula takes ``Lanes`` of each matrix and each float32 number. It returns what to write to the first matrix, or None,
    and then ``n_sums`` terms, whose sums the intrinsic returns. No branch is left in the loop, nor any load that is not used.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        arrays = [context.make_array(strided)(context, builder, value) for value in cgutils.unpack_tuple(builder, args[1])]
        numbers = [_repeat(builder, value) for value in cgutils.unpack_tuple(builder, args[3])]
        sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(n_sums)]

        def step(formula: Callable[..., Any], column: Any, mask: Any) -> None:
            pointers = [_pointer(builder, array, args[2], column, FLOATS) for array in arrays]
            values = [_read(builder, pointer, mask) for pointer in pointers]
            written, *terms = formula(*(Lanes(builder, value) for value in values + numbers))
            if written is not None:
                _write(builder, pointers[0], mask, written.value)
            for slot, term in zip(sums, terms, strict=True):
                inside = term if mask is None else Lanes(builder, builder.select(mask, term.value, FLOATS(None)))
                builder.store((Lanes(builder, builder.load(slot)) + inside).value, slot)

        width, end = builder.extract_value(arrays[0].shape, 1), builder.append_basic_block()
        ragged = builder.urem(width, width.type(LANES))
        whole, switch = builder.sub(width, ragged), builder.switch(args[0], end)
        for choice, formula in enumerate(formulas):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(choice, builder.block)
            with cgutils.for_range_slice(builder, width.type(0), whole, width.type(LANES)) as (column, _):
                step(formula, column, None)
            with cgutils.if_unlikely(builder, cgutils.is_true(builder, ragged)):
                step(formula, whole, _first_lanes(builder, ragged))
            builder.branch(end)
        builder.position_at_end(end)
        return context.make_tuple(builder, signature.return_type, [_total(builder, builder.load(slot)) for slot in sums])

    @intrinsic
    def run(_: Any, choice: Any, matrices: Any, row: Any, numbers: Any) -> Any:
        result = types.UniTuple(types.float32, n_sums)
        return result(types.int64, types.UniTuple(strided, len(matrices)), types.intp, numbers), generate

    return run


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
