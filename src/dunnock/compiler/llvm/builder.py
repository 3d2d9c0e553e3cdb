"""A small typed builder of LLVM IR.

Python runs once to write the code: `for i in code.range(n)` emits a loop around one pass through
its body, and operators on values emit instructions. Plain integers fold as they are met.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import hashlib
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from dunnock.compiler.llvm.target import Target

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "bfloat": 16, "float": 32, "double": 64}


class Kind(NamedTuple):
    """An LLVM type: a scalar, or a vector of `lanes` scalars."""

    element: str
    lanes: int = 0

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def bits(self) -> int:
        return _BITS[self.element]

    @property
    def suffix(self) -> str:
        """How intrinsics spell this type in their names."""
        element = f"f{self.bits}" if self.is_float else self.element
        return f"v{self.lanes}{element}" if self.lanes else element

    def of(self, element: str) -> Kind:
        return Kind(element, self.lanes)

    def times(self, lanes: int) -> Kind:
        return Kind(self.element, lanes)

    def __str__(self) -> str:
        element, lanes = self
        return f"<{lanes} x {element}>" if lanes else element


BOOL, BYTE, INT32, INT64 = Kind("i1"), Kind("i8"), Kind("i32"), Kind("i64")
POINTER, VOID = Kind("ptr"), Kind("void")
# Booleans take a byte in memory.
STORED = {"bool": BYTE, "uint8": BYTE, "int16": Kind("i16"), "int32": INT32, "int64": INT64}
STORED |= {"float32": Kind("float"), "float64": Kind("double")}


class Value:
    """A register or a literal. Integers are signed, except bytes and booleans."""

    __slots__ = ("code", "kind", "text")

    def __init__(self, code: FunctionBuilder, kind: Kind, text: str) -> None:
        self.code, self.kind, self.text = code, kind, text

    def __str__(self) -> str:
        return f"{self.kind} {self.text}"

    def like(self, other: Any) -> Value:
        return other if isinstance(other, Value) else self.code.literal(other, self.kind)

    def _binary(self, opcode: str, other: Any, result: Kind | None = None) -> Value:
        other = self.like(other)
        assert other.kind == self.kind, f"{opcode} of {self.kind} and {other.kind}"
        return self.code.emit(result or self.kind, f"{opcode} {self}, {other.text}")

    def _arithmetic(self, opcode: str, other: Any) -> Value:
        return self._binary("f" + opcode if self.kind.is_float else opcode, other)

    def _compare(self, condition: str, other: Any) -> Value:
        sign = "" if condition == "eq" else "u" if self.kind.element == "i8" else "s"
        opcode = f"fcmp o{condition}" if self.kind.is_float else f"icmp {sign}{condition}"
        return self._binary(opcode, other, self.kind.of("i1"))

    def __add__(self, other: Any) -> Value:
        return self if type(other) is int and other == 0 else self._arithmetic("add", other)

    def __mul__(self, other: Any) -> Value:
        if isinstance(other, Value) and other.kind == BOOL:  # A mask, as in NumPy.
            return other.select(self, 0)
        return self if type(other) is int and other == 1 else self._arithmetic("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Value:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: Any) -> Value:
        return self.like(other) - self

    def __neg__(self) -> Value:
        return self.code.emit(self.kind, f"fneg {self}") if self.kind.is_float else 0 - self

    def __truediv__(self, other: Any) -> Value:
        # LLVM's code generator assumes that a lane of zero over zero is zero, and then drops the
        # select that would have cleared a padding lane's NaN. The fence, which emits no
        # instruction, hides the quotient from that analysis.
        quotient = self._binary("fdiv", other)
        return quotient.intrinsic("arithmetic.fence") if self.kind.lanes > 1 else quotient

    def __rtruediv__(self, other: Any) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Any) -> Value:
        """The quotient, rounded towards zero."""
        return self._binary("sdiv", other)

    def unsigned_quotient(self, other: Any) -> Value:
        return self._binary("udiv", other)

    def __and__(self, other: Any) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Any) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Any) -> Value:
        return self._binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Any) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: Any) -> Value:
        return self._binary("ashr", other)

    def unsigned_shift(self, other: Any) -> Value:
        return self._binary("lshr", other)

    def __lt__(self, other: Any) -> Value:
        return self._compare("lt", other)

    def __le__(self, other: Any) -> Value:
        return self._compare("le", other)

    def __gt__(self, other: Any) -> Value:
        return self._compare("gt", other)

    def __ge__(self, other: Any) -> Value:
        return self._compare("ge", other)

    def equals(self, other: Any) -> Value:
        return self._compare("eq", other)

    def within(self, limit: Any) -> Value:
        """Whether `0 <= self < limit`."""
        return self._binary("icmp ult", limit, self.kind.of("i1"))

    def select(self, if_true: Any, if_false: Any) -> Value:
        """`if_true if self else if_false`. At least one must be a `Value`, to give the type."""
        typed = if_true if isinstance(if_true, Value) else if_false
        return self.code.emit(
            typed.kind, f"select {self}, {typed.like(if_true)}, {typed.like(if_false)}"
        )

    def at_most(self, bound: Any) -> Value:
        """The lesser of the two. A NaN here is passed on."""
        return (self > bound).select(bound, self)

    def at_least(self, bound: Any) -> Value:
        return (self < bound).select(bound, self)

    def intrinsic(self, name: str, *others: Any) -> Value:
        operands = [self, *map(self.like, others)]
        return self.code.intrinsic(f"{name}.{self.kind.suffix}", self.kind, *operands)

    def multiply_add(self, factor: Any, addend: Any) -> Value:
        """`self * factor + addend`, in one instruction where the target has it."""
        # On 32-bit Arm, LLVM would choose a multiplication and an addition.
        target = self.code.target
        force_fma = target.has_fpu and target.architecture.startswith(("armv7", "thumb"))
        return self.intrinsic("fma" if force_fma else "fmuladd", factor, addend)

    def reinterpret(self, element: str) -> Value:
        kind = self.kind.of(element)
        return self.code.emit(kind, f"bitcast {self} to {kind}")

    def convert(self, element: str) -> Value:
        old, new = self.kind, self.kind.of(element)
        if old == new:
            return self
        if old.is_float and not new.is_float:
            sign = "u" if new.bits == 8 else "s"
            return self.code.intrinsic(f"fpto{sign}i.sat.{new.suffix}.{old.suffix}", new, self)
        if old.is_float:
            opcode = "fpext" if new.bits > old.bits else "fptrunc"
        elif new.is_float:
            opcode = "uitofp" if old.bits <= 8 else "sitofp"
        else:
            opcode = "trunc" if new.bits < old.bits else "zext" if old.bits <= 8 else "sext"
        return self.code.emit(new, f"{opcode} {self} to {new}")

    def splat(self, lanes: int) -> Value:
        vector = Value(self.code, self.kind.times(1), "poison")
        return vector.with_lane(0, self).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """The given lanes of this vector followed by `second`, which is zeros by default."""
        mask = self.code.vector(lanes, "i32")
        operands = f"{self}, {second or self.like(0)}, {mask}"
        return self.code.emit(self.kind.times(len(lanes)), f"shufflevector {operands}")

    def any(self) -> Value:
        """Whether any lane of these booleans is true."""
        name = f"vector.reduce.or.{self.kind.suffix}"
        return self.code.intrinsic(name, BOOL, self) if self.kind.lanes else self

    def lane(self, index: int) -> Value:
        return self.code.emit(self.kind.times(0), f"extractelement {self}, i32 {index}")

    def with_lane(self, index: int, value: Value) -> Value:
        return self.code.emit(self.kind, f"insertelement {self}, {value}, i32 {index}")


Index = int | Value


def offset(strides: Sequence[int], position: Mapping[int, Index]) -> Index:
    # Fixed parts are added last, so that neighbouring addresses share a register.
    parts = [index * strides[axis] for axis, index in position.items() if strides[axis]]
    return sum(sorted(parts, key=lambda part: isinstance(part, int)))


@dataclass(slots=True, unsafe_hash=True)  # A frozen one takes four times as long to make.
class Pointer:
    """An address, and the kind of element that offsets from it count."""

    address: Value
    element: Kind

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        code = self.address.code
        instruction = f"getelementptr {self.element}, {self.address}, {code.index(offset)}"
        return Pointer(code.emit(POINTER, instruction), self.element)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Value) -> None:
        (self + offset).store(value)

    def load(self, lanes: int = 0) -> Value:
        kind = self.element.times(lanes or self.element.lanes)
        return self.address.code.emit(kind, f"load {kind}, {self.address}{self._alignment}")

    def store(self, value: Value) -> None:
        self.address.code.emit(VOID, f"store {value}, {self.address}{self._alignment}")

    def masked_load(self, mask: Value) -> Value:
        kind, code = self.element.times(mask.kind.lanes), mask.code
        operands = self.address, code.literal(1, INT32), mask, code.literal(0, kind)
        return code.intrinsic(f"masked.load.{kind.suffix}.p0", kind, *operands)

    def masked_store(self, value: Value, mask: Value) -> None:
        operands = value, self.address, mask.code.literal(1, INT32), mask
        mask.code.intrinsic(f"masked.store.{value.kind.suffix}.p0", VOID, *operands)

    def prefetch(self) -> None:
        """Ask for this cache line. Any address is safe."""
        code = self.address.code
        options = (code.literal(n, INT32) for n in (0, 2, 1))  # To read, soon, as data.
        code.intrinsic("prefetch.p0", VOID, self.address, *options)

    def to(self, element: Kind) -> Pointer:
        return Pointer(self.address, element)

    @property
    def _alignment(self) -> str:
        return "" if self.element == POINTER else f", align {max(1, self.element.bits // 8)}"


@functools.lru_cache(maxsize=4096)
def _literal_text(number: int | str, kind: Kind) -> str:
    """A float is given in hexadecimal, since 0.0 and -0.0 would be one key."""
    if isinstance(number, str):
        with np.errstate(over="ignore"):
            rounded = np.dtype(f"f{kind.bits // 8}").type(float.fromhex(number))
        text = "0x" + struct.pack(">d", rounded).hex()
    elif kind.bits == 1:
        text = "true" if number else "false"
    else:
        text = str((number + 2 ** (kind.bits - 1)) % 2**kind.bits - 2 ** (kind.bits - 1))
    return f"splat ({kind.element} {text})" if kind.lanes else text


@functools.lru_cache(maxsize=1024)
def _vector_text(numbers: tuple[int, ...], element: str) -> str:
    return f"<{', '.join(f'{element} {number}' for number in numbers)}>"


class Globals:
    """What the functions of a module share: the target, declared intrinsics and constant data."""

    def __init__(self, target: Target) -> None:
        self.target, self.word = target, Kind(f"i{target.pointer_bits}")
        self.declarations: dict[str, None] = {}
        self._definitions: list[str] = []
        self._data: dict[bytes, str] = {}

    @property
    def data_bytes(self) -> int:
        return sum(-(-len(contents) // 64) * 64 for contents in self._data)

    def data(self, contents: bytes) -> str:
        """The name of a constant that holds `contents`, aligned to a cache line.

        It depends only on them, so that modules can be joined.
        """
        if contents not in self._data:
            name = self._data[contents] = f"@data.{hashlib.sha256(contents).hexdigest()[:24]}"
            text = "\\" + contents.hex("\\") if contents else ""
            self._definitions.append(
                f'{name} = private constant [{len(contents)} x i8] c"{text}", align 64'
            )
        return self._data[contents]


class FunctionBuilder:
    """The body of one function, as it is written."""

    def __init__(self, module: Globals, parameters: Sequence[Kind]) -> None:
        self.module, self.target = module, module.target
        self.word = module.word
        self.parameters = [Value(self, kind, f"%a{n}") for n, kind in enumerate(parameters)]
        self.callees: set[str] = set()
        self._numbers = itertools.count(1)  # The entry block is number 0.
        self._allocations: list[str] = []
        self._lines: list[str] = []

    @property
    def body(self) -> str:
        return "\n".join(self._allocations + self._lines)

    def emit(self, kind: Kind, instruction: str) -> Value:
        name = f"%{next(self._numbers)}"  # LLVM parses numbers faster than names.
        self._lines.append(f"  {instruction}" if kind is VOID else f"  {name} = {instruction}")
        return Value(self, kind, name)

    def literal(self, number: Any, kind: Kind) -> Value:
        exact = float(number).hex() if kind.is_float else int(number)
        return Value(self, kind, _literal_text(exact, kind))

    def vector(self, numbers: Sequence[int], element: str) -> Value:
        return Value(self, Kind(element, len(numbers)), _vector_text(tuple(numbers), element))

    def table(self, numbers: Sequence[float], element: str) -> Pointer:
        """Constant floats, in the module's data."""
        contents = np.array(numbers, f"<f{_BITS[element] // 8}").tobytes()
        return Pointer(Value(self, POINTER, self.module.data(contents)), Kind(element))

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.literal(index, self.word)

    def call(self, function: str | Value, result: Kind, *arguments: Value) -> Value:
        callee = function.text if isinstance(function, Value) else f"@{function}"
        self.callees.add(callee.removeprefix("@"))
        return self.emit(result, f"call {result} {callee}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, result: Kind, *arguments: Value) -> Value:
        kinds = ", ".join(str(argument.kind) for argument in arguments)
        self.module.declarations[f"declare {result} @llvm.{name}({kinds})"] = None
        return self.call(f"llvm.{name}", result, *arguments)

    def allocate(self, element: Kind, count: int = 1) -> Pointer:
        """Space on the stack, for the length of the call."""
        name = f"%slot{next(self._numbers)}"  # It is out of order, which a number may not be.
        space = f"[{count} x {element}], align 64" if count > 1 else element
        self._allocations.append(f"  {name} = alloca {space}")
        return Pointer(Value(self, POINTER, name), element)

    def variable(self, initial: Index) -> Pointer:
        """A value that a loop can change. LLVM keeps it in a register."""
        value = self.index(initial)
        variable = self.allocate(value.kind)
        variable.store(value)
        return variable

    def finish(self, result: Value | None = None) -> None:
        self.emit(VOID, f"ret {result or VOID}")
        self._start(self._label())

    @contextlib.contextmanager
    def when(self, condition: Value | Literal[True], *, rarely: bool = False) -> Iterator[None]:
        if condition is True:
            yield
            return
        inside, after = self._label(), self._label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        self.emit(VOID, f"br {condition}, label %{inside}, label %{after}{weights}")
        self._start(inside)
        yield
        self.emit(VOID, f"br label %{after}")
        self._start(after)

    @contextlib.contextmanager
    def loop(self, condition: Callable[[], Value], *, once: bool = False) -> Iterator[None]:
        """Repeat the body while `condition()` holds; with `once`, skip the first test."""
        inside, after = self._label(), self._label()
        entry = self.literal(True, BOOL) if once else condition()
        self.emit(VOID, f"br {entry}, label %{inside}, label %{after}")
        self._start(inside)
        yield
        self.emit(VOID, f"br {condition()}, label %{inside}, label %{after}")
        self._start(after)

    def range(
        self, start: Index, stop: Index, step: Index = 1, *, once: bool = False, unroll: int = 1
    ) -> Iterator[Index]:
        """A counted loop. With constant bounds and at most `unroll` passes, it is unrolled."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
            passes = builtins.range(start, max(stop, start + once), step)
            if len(passes) <= unroll:
                yield from passes
                return
        counter = self.variable(start)
        with self.loop(lambda: counter.load() < stop, once=once):
            index = counter.load()
            yield index
            counter.store(index + step)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
