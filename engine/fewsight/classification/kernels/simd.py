"""A Numba type for 16 floats in registers, which LLVM maps to AVX-512, AVX2 or NEON.

The auto-vectorizer cannot keep a tile of accumulators in registers, which makes its matrix products
2 to 6 times slower, and a BLAS call costs too much for matrices as small as a query window's. Vectors
support `+`, `-`, `*` and `/`, and a scalar operand is broadcast. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
_IR_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FLOAT_ALIGNMENT = 4

Vector = Any  # For annotations. Values of this type exist only in compiled code.


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _IR_VECTOR)


_vector = _VectorType(f"float32x{LANES}")


def _emit_operands(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Return `arguments` as vectors, broadcasting any scalars."""
    operands = []
    for value, value_type in zip(arguments, signature.args, strict=True):
        if value_type != _vector:
            scalar = context.cast(builder, value, value_type, types.float32)
            first_lane = builder.insert_element(_IR_VECTOR(None), scalar, ir.IntType(32)(0))
            value = builder.shuffle_vector(first_lane, first_lane, ir.VectorType(ir.IntType(32), LANES)(None))
        operands.append(value)
    return operands


def _register_operators(instruction: str, *operators: Callable[..., object]) -> None:
    def infer_type(first, second):  # type: ignore[no-untyped-def]  # Numba copies this signature.
        return _vector if _vector in (first, second) else None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # `contract` lets LLVM fuse a multiplication and an addition.
        return getattr(builder, instruction)(
            *_emit_operands(context, builder, signature, arguments), flags=["contract"]
        )

    for function in operators:
        type_callable(function)(lambda _context: infer_type)
        for operand_types in ((_vector, _vector), (_vector, types.Number), (types.Number, _vector)):
            lower_builtin(function, *operand_types)(generate)


_register_operators("fadd", operator.add, operator.iadd)
_register_operators("fsub", operator.sub)
_register_operators("fmul", operator.mul, operator.imul)
_register_operators("fdiv", operator.truediv)


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return a vector pointer to `matrix[row, column]`, which are the first three `arguments`."""
    matrix = context.make_array(signature.args[0])(context, builder, arguments[0])
    offset = builder.add(builder.mul(arguments[1], builder.extract_value(matrix.shape, 1)), arguments[2])
    return builder.bitcast(builder.gep(matrix.data, [offset]), _IR_VECTOR.as_pointer())


def _is_float_matrix(array_type: Any) -> bool:
    return (array_type.dtype, array_type.ndim, array_type.layout) == (types.float32, 2, "C")


@intrinsic
def load(_typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return `matrix[row, column : column + LANES]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, arguments), align=_FLOAT_ALIGNMENT)

    return (_vector(matrix, types.intp, types.intp), generate) if _is_float_matrix(matrix) else None


@intrinsic
def store(_typing_context: Any, matrix: Any, row: Any, column: Any, values: Any) -> Any:
    """Assign `values` to `matrix[row, column : column + LANES]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[3], _emit_address(context, builder, signature, arguments), align=_FLOAT_ALIGNMENT)

    return (types.void(matrix, types.intp, types.intp, _vector), generate) if _is_float_matrix(matrix) else None


@intrinsic
def load_scalar(_typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return `matrix[row, column]`, without the test for negative indices that Numba's indexing has."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, ir.FloatType().as_pointer()))

    return (types.float32(matrix, types.intp, types.intp), generate) if _is_float_matrix(matrix) else None


@intrinsic
def broadcast(_typing_context: Any, value: Any) -> Any:
    """Return a vector with `value` in all lanes."""
    return _vector(types.float32), lambda *parameters: _emit_operands(*parameters)[0]


def _generate_selection(comparison: str) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = _emit_operands(context, builder, signature, arguments)
        return builder.select(builder.fcmp_ordered(comparison, *operands), *operands)

    return generate


@intrinsic
def maximum(_typing_context: Any, first: Any, second: Any) -> Any:
    return _vector(first, second), _generate_selection(">")


@intrinsic
def minimum(_typing_context: Any, first: Any, second: Any) -> Any:
    return _vector(first, second), _generate_selection("<")


@intrinsic
def keep_above(_typing_context: Any, values: Any, threshold: Any) -> Any:
    """Return `values`, with 0 in the lanes that do not exceed `threshold`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_above = builder.fcmp_ordered(">", *_emit_operands(context, builder, signature, arguments))
        return builder.select(is_above, arguments[0], _IR_VECTOR(None))

    return _vector(_vector, threshold), generate


@intrinsic
def mask_above(_typing_context: Any, values: Any, threshold: Any) -> Any:
    """Return an integer whose bit `i` is set if lane `i` exceeds `threshold`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_above = builder.fcmp_ordered(">", *_emit_operands(context, builder, signature, arguments))
        return builder.zext(builder.bitcast(is_above, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(_vector, threshold), generate


@intrinsic
def count_trailing_zeros(_typing_context: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of `mask`, which must not be 0."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(True))

    return types.int64(types.int64), generate


@intrinsic
def sum_lanes(_typing_context: Any, values: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _IR_VECTOR])
        reduce = builder.module.declare_intrinsic(f"llvm.vector.reduce.fadd.v{LANES}f32", fnty=function_type)
        return builder.call(reduce, [ir.FloatType()(0), arguments[0]], fastmath=["reassoc", "nsz"])

    return types.float32(_vector), generate


@intrinsic
def cast_to_pointer(_typing_context: Any, address: Any) -> Any:
    """Convert an integer `address` to the void pointer that `numba.carray` takes."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.intp), generate
