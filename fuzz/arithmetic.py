"""Every elementwise function before every kind of reduction, scatter and epilogue.

    python -m fuzz.arithmetic [--minutes 30] [--seed 0] [--targets cuda ...]

The results of generated code are compared with the NumPy evaluator's. Operands come straight from
memory, inside each function's domain, so that a padding lane is the only place where it is outside.
The suite runs some seeded cases of this; the command goes on for as long as it is told.
"""

import argparse
import functools
import itertools
import os
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import dunnock as dn
from dunnock.graph import tree
from dunnock.graph.types import Steps
from dunnock.ops import arithmetic
from dunnock.runtime.native import llvm, workspace

FLOATS, INTEGERS = ("float32", "float64"), ("int32", "int64", "uint8", "int16", "bool")
# The range of each domain's sizes, and whether it has negative numbers too.
DOMAINS = {
    "any": (0.0, 3.0, True),
    "positive": (0.2, 4.0, False),
    "not zero": (0.3, 3.0, True),
    "unit": (0.0, 0.9, True),
    "above one": (1.2, 5.0, False),
}


def _named(domains, names):
    return {name: (getattr(dn, name), *domains) for name in names.split()}


OF_NUMBERS = {
    **_named(["any"], "abs negative sign square floor ceil rint trunc round relu logical_not"),
    **_named(["any", "any"], "add subtract multiply maximum minimum equal not_equal less"),
    **_named(["any", "any"], "less_equal greater logical_and logical_or logical_xor"),
    **_named(["any", "not zero"], "divide floor_divide remainder"),
    "fmod": (arithmetic.fmod, "any", "not zero"),
    "clip": (lambda a, b: dn.clip(a, -1, b), "any", "positive"),
    "where": (lambda a, b: dn.where(a > b, a, 2 * b), "any", "any"),
    "cube": (lambda a: a**3, "any"),
    **{f"to {x}": (lambda a, x=x: a.astype(x), "positive") for x in (*INTEGERS, "float32")},
}
OF_FLOATS = {
    **_named(["any"], "exp expm1 sin cos tanh erf erfc sigmoid softplus sinh cosh atan asinh"),
    **_named(["any"], "leaky_relu elu gelu silu isfinite isnan isinf signbit"),
    **_named(["positive"], "sqrt log log1p log2 log10"),
    **_named(["unit"], "asin acos atanh tan"),
    **_named(["not zero", "not zero"], "atan2 hypot copysign logaddexp nextafter"),
    "acosh": (dn.acosh, "above one"),
    "reciprocal": (dn.reciprocal, "not zero"),
    "power": (dn.power, "positive", "any"),
    "inverse cube": (lambda a: a**-3, "not zero"),
    "inverse root": (lambda a: a**-0.5, "positive"),
    # Its slope is kept near 1, or it would magnify the rounding of a gradient that sums to 0.
    "far sine": (lambda a: dn.sin(a + dn.stop_gradient(a * 2.0**70)), "any"),
    "to float16": (lambda a: arithmetic.apply("round_to_float16", a), "any"),
    "to bfloat16": (lambda a: arithmetic.apply("round_to_bfloat16", a), "any"),
}
OF_INTEGERS = {
    **_named(["any", "any"], "bitwise_and bitwise_or bitwise_xor"),
    **_named(["any", "positive"], "left_shift right_shift"),
    "invert": (dn.invert, "any"),
    "integer power": (dn.power, "any", "positive"),
}
FUNCTIONS = OF_NUMBERS | OF_FLOATS | OF_INTEGERS


def _floats(y):
    return y if y.is_float else y.astype(float)


def _shuffle(size, dtype):
    """A matrix whose products are exact, and keep an operand in its domain."""
    return dn.asarray(np.roll(np.eye(size), 1, 0), dtype if dtype in FLOATS else "int32")


def _segments(y):
    by_column = (
        dn.moveaxis(y, 0, -1).reshape(-1, y.shape[0]) if not y.rows else y.sum(0).reshape(-1)
    )
    return dn.segment_sum(by_column, np.arange(by_column.shape[0]) % 3, 3)


def _before(sink):
    return lambda function, *operands: sink(function(*operands))


def _epilogue(product, sink=lambda y: y):
    return lambda function, a, *b: sink(function(product(a).astype(a.dtype), *b))


def _product(a):
    return a @ _shuffle(a.shape[-1], a.dtype)


def _convolution(a):
    taps = dn.stack([dn.pad(a, [(0, 0), (n, 1 - n), (0, 0)])[:, :-1] for n in (0, 1)], 2)
    shuffle = _shuffle(a.shape[-1], a.dtype)
    return dn.einsum("nmtc,tcf->nmf", taps, dn.stack([shuffle, 0 * shuffle]))


# Each takes a function and its operands, which broadcast to (rows, middle, last).
SINKS = {
    "store": _before(lambda y: y),
    **{
        f"{name} over {axis}": _before(functools.partial(getattr(dn, name), axis=axis))
        for name in ("sum", "max", "min")
        for axis in (None, 0, 1, 2, (0, 1), (1, 2))
    },
    "mean": _before(lambda y: dn.mean(y, -1)),
    "variance": _before(lambda y: dn.var(y, 1)),
    "any": _before(lambda y: dn.any(y != y, -1) | dn.all(y == y, 1)[:, :1]),
    "logsumexp": _before(lambda y: dn.logsumexp(y, -1)),
    "softmax": _before(lambda y: dn.softmax(dn.tanh(_floats(y)))),
    "argmax": _before(lambda y: dn.take_along_axis(y, y.argmax(-1, keepdims=True))),
    "cumsum": _before(lambda y: dn.cumsum(y, -1)),
    "dot": _before(lambda y: dn.vecdot(_floats(y), np.linspace(1, 2, y.shape[-1]))),
    "product": _before(lambda y: y @ np.ones((y.shape[-1], 3), "int32")),
    "scatter": _before(_segments),
    "sum over time": _before(lambda y: dn.sum_steps(_steps(y))),
    "max over time": _before(lambda y: dn.max_steps(_steps(y))),
    "transpose": _before(lambda y: dn.swapaxes(y, 1, 2)),
    "pad": _before(lambda y: dn.pad(y, [(0, 0), (0, 0), (1, 2)])),
    "epilogue": _epilogue(_product),
    "epilogue and sum": _epilogue(_product, lambda y: y.sum(-1)),
    "epilogue and batch sum": _epilogue(_product, lambda y: y.sum(0)),
    "epilogue of taps": _epilogue(_convolution),
}


def _steps(y):
    return y if isinstance(y.rows, Steps) else dn.as_sequences(y)


BROADCASTS = [(1, 1, 1), (0, 0, 1), (0, 1, 1), (1, 0, 1), (1, 1, 0), (1, 0, 0), (0, 0, 0)]
NATIVE, GPU = ("128", "256", "512"), ("cuda",)
FLOAT32_ONLY = ("cortex-m0plus", "cortex-m4f", "cortex-m33", "riscv32")
EXPORTED = ("x86-64", "aarch64", "armv7", "cortex-m7", "riscv64", "wasm", *FLOAT32_ONLY)


@dataclass(frozen=True)
class Part:
    function: str
    sink: str
    dtype: str
    broadcast: tuple[int, ...]  # For each axis, whether the last of several operands has it.
    differentiated: bool

    def results(self, *operands):
        function = FUNCTIONS[self.function][0]
        if len(operands) > 1 and not self.broadcast[0]:
            operands = operands[0], dn.max(operands[1], 0).astype(operands[1].dtype)

        def run(*operands):
            return SINKS[self.sink](function, *operands)

        y = run(*operands)
        if not (self.differentiated and y.is_float and self.dtype in FLOATS):
            return y
        return y, dn.grad(lambda each: run(*each).sum())(operands)


@dataclass(frozen=True)
class Case:
    parts: tuple[Part, ...]
    shape: tuple[int, int, int]
    dtype: str
    target: str
    rows: str  # "fixed", "samples" or "steps".
    threads: int
    seed: int

    def arguments(self):
        rng, named = np.random.default_rng(self.seed), {}
        for number, part in enumerate(self.parts):
            for position, domain in enumerate(FUNCTIONS[part.function][1:]):
                kept = (1, *part.broadcast[1:]) if position else (1, 1, 1)
                shape = [n if has else 1 for n, has in zip(self.shape, kept, strict=True)]
                named[f"p{number}_{position}"] = _operand(rng, domain, part.dtype, shape)
        return named

    def function(self, **named):
        return [
            part.results(*(x for name, x in named.items() if name.startswith(f"p{number}_")))
            for number, part in enumerate(self.parts)
        ]

    def model(self, backend):
        inputs = {
            name: dn.Input(x.shape[1:], dtype=None if x.dtype.kind == "f" else x.dtype.name)
            for name, x in self.arguments().items()
        }
        return dn.Model(self.function, inputs, dtype=self.dtype, backend=backend)

    def computed(self, backend):
        named = self.arguments()
        if self.rows == "samples":
            return self.model(backend).predict(named)
        if self.rows == "steps":
            lengths = np.diff([0, self.shape[0] // 3, self.shape[0] // 3, self.shape[0]])
            named = {name: dn.Ragged.from_values(x, lengths) for name, x in named.items()}
        return dn.jit(self.function, backend=backend)(**named)


def _operand(rng, domain, dtype, shape):
    low, high, signed = DOMAINS[domain]
    sizes = rng.uniform(low, high, shape)
    if dtype not in FLOATS:
        sizes = np.ceil(sizes) if low else np.floor(sizes)
    signs = rng.choice([-1, 1], shape) if signed and dtype not in ("uint8", "bool") else 1
    return (sizes * signs).astype(dtype)


def cases(seed, targets, parts=6):
    """Without end. Each function meets each sink once before any pair comes again."""
    rng = np.random.default_rng(seed)

    def choice(options):
        return options[rng.integers(len(options))]

    def pairs():
        while True:
            every = list(itertools.product(FUNCTIONS, SINKS))
            yield from (every[n] for n in rng.permutation(len(every)))

    def part(function, sink, float_type):
        dtypes = [float_type] * 5 * (function not in OF_INTEGERS)
        dtypes += INTEGERS * (function not in OF_FLOATS)
        dtypes = [x for x in dtypes if x != "bool" or function in OF_NUMBERS]
        return Part(function, sink, choice(dtypes), choice(BROADCASTS), rng.random() < 0.3)

    remaining = pairs()
    for target in itertools.cycle(targets):
        dtype = "float32" if target in FLOAT32_ONLY else choice(["float32", *FLOATS])
        chosen = tuple(part(*pair, dtype) for pair in itertools.islice(remaining, parts))
        shape = choice([1, 2, 5, 19, 50]), choice([1, 1, 2, 3, 9]), int(rng.integers(1, 50))
        rows = "samples" if target in EXPORTED else choice(["fixed", "samples", "steps"])
        settings = shape, dtype, target, rows, choice([1, 1, 2]), int(rng.integers(2**31))
        # Exported code takes a network's own sequences one sample at a time, so they go alone.
        timed = [each for each in chosen if target in EXPORTED and "time" in each.sink]
        yield Case(tuple(each for each in chosen if each not in timed), *settings)
        yield from (Case((replace(each, broadcast=(1, 1, 0)),), *settings) for each in timed)


def check(case):
    expected = _flat(case.computed("numpy"))
    if case.target in EXPORTED:
        found = _exported(case, expected)
    else:
        dn.set_threads(case.threads)
        with llvm.vector_bits(int(case.target) if case.target in NATIVE else None):
            found = _flat(case.computed("cuda" if case.target == "cuda" else "native"))
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        seen = f"Output {number} is {ours.ravel()[:6]}, not {theirs.ravel()[:6]}"
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), seen
        if theirs.dtype.kind == "f":
            assert np.isfinite(theirs).all(), seen
            # A sum's terms may cancel, so its error goes by their number and not by its size.
            size = abs(theirs).max(initial=0) + np.sqrt(np.prod(case.shape) / theirs.size)
            tolerance = size * (2e-5 if theirs.dtype == "float32" else 1e-11)
            assert (abs(ours - theirs) <= tolerance).all(), seen
        else:
            assert (ours == theirs).all(), seen


def _flat(results):
    return [np.asarray(y.values if isinstance(y, dn.Ragged) else y) for y in tree.leaves(results)]


def _exported(case, like):
    import toolchains

    inputs, rows = list(case.arguments().items()), case.shape[0]
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), case.model("native")
        for name, x in inputs:
            x.tofile(folder / name)
        if case.target == "wasm":
            model.export(folder / "net.wasm", name="net")
            toolchains.run_node(_script(inputs, rows), folder=folder)
        else:
            model.export(folder / "net.o", name="net", target=case.target)
            (folder / "main.c").write_text(_program(inputs, like, rows))
            toolchains.run_c("main.c", "net.o", folder=folder, target=case.target)
        return [np.fromfile(folder / f"y{n}", y.dtype).reshape(y.shape) for n, y in enumerate(like)]


def _program(inputs, outputs, rows):
    arrays = [*inputs, *((f"y{n}", y) for n, y in enumerate(outputs))]
    declared = "".join(f"static double {name}_[{x.nbytes // 8 + 1}];" for name, x in arrays)
    copy = 'f = fopen("{0}", "{1}b"); if (f{2}({0}_, 1, {3}, f) != {3}) return 2; fclose(f);'
    reads = "".join(copy.format(name, "r", "read", x.nbytes) for name, x in inputs)
    writes = "".join(copy.format(name, "w", "write", y.nbytes) for name, y in arrays[len(inputs) :])
    call = f"net_predict({''.join(f'(void *){name}_, ' for name, _ in arrays)}{rows}, scratch)"
    return f"""#include <stdio.h>
        #include "net.h"
        {declared} static char scratch[net_SCRATCH_BYTES({rows})];
        int main(void) {{ FILE *f; {reads}
            if ({call}) return 1;
            {writes} return 0; }}"""


def _script(inputs, rows):
    kinds = {"int64": "BigInt64", "bool": "Uint8"}
    fed = ", ".join(
        f'{name}: read("{name}", {kinds.get(x.dtype.name, x.dtype.name.capitalize())}Array)'
        for name, x in inputs
    )
    return f"""import {{ load }} from "./net.mjs";
        const net = await load(read("net.wasm")), y = net.predict({{{fed}}}, {rows});
        const several = net.outputs.length > 1;
        net.outputs.forEach(({{ name }}, n) => write(`y${{n}}`, several ? y[name] : y));"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--targets", nargs="+", default=[*NATIVE * 5, *EXPORTED])
    options = parser.parse_args()
    sys.path.append(str(Path(__file__).parent.parent / "tests"))  # For the toolchains.
    workspace.THREAD_WORK = workspace._MERGE_WORK = 0  # Small work is shared out too.
    end, count, failed = time.monotonic() + 60 * options.minutes, 0, 0
    with tempfile.TemporaryDirectory() as os.environ["DUNNOCK_CACHE"]:
        for case in cases(options.seed, options.targets):
            if time.monotonic() > end:
                break
            count += 1
            try:
                check(case)
            except Exception as error:
                failed += 1
                print(f"{type(error).__name__}: {str(error)[:300]}\n    in {case}", flush=True)
    print(f"{failed} of {count} cases failed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
