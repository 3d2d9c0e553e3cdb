"""Models that between them have all that version 3 of the file format adds."""

import dunnock as dn
from dunnock import nn
from dunnock.ops import arithmetic


def tails_and_remainders():
    def net(x):
        h = nn.Dense(3)(x)
        rounded = (arithmetic.apply(f"round_to_{name}", h) for name in ("float16", "bfloat16"))
        return dn.gelu(h), h % 0.3, *rounded

    return dn.Model(net, dn.Input(2), seed=29, dtype="float64")


def integers_over_time():
    def net(ids):
        steps = dn.as_sequences(ids)
        counts = (
            dn.sum_steps(steps) + dn.max_steps(steps) + dn.segment_sum(ids[:, 0], ids[:, 1], 3)[0]
        )
        return nn.Dense(2)(counts[:, None].astype(float))

    return dn.Model(net, dn.Input(3, dtype="int32"), seed=30)


def loops():
    reverse_gradient = dn.custom_vjp(lambda x: x)
    reverse_gradient.defvjp(lambda x: (x, None), lambda _, d: (-d,))

    def net(x):
        field = nn.Dense(2)
        h, _ = dn.loop(lambda h, _: (h + dn.tanh(field(h)), None), x, length=3)
        halved = dn.vmap(
            lambda h: dn.while_loop(lambda h: (h * h).sum() > 0.1, lambda h: h / 2, h, max_steps=9)
        )
        return nn.Dense(1)(reverse_gradient(halved(h)))

    return dn.Model(net, dn.Input(2), seed=31, dtype="float64")


def matrices():
    def net(x):
        a = nn.Dense(25)(x).reshape(-1, 5, 5)
        factor = dn.linalg.cholesky(a @ a.mT + dn.eye(5))
        solved = dn.linalg.solve(
            factor + 0.1 * a, dn.linalg.solve_triangular(factor, a, lower=True)
        )
        cofactors = dn.grad(lambda a: dn.linalg.det(a).sum())(a)
        parts = solved, cofactors, dn.linalg.eigh(a).eigenvectors, dn.linalg.qr(a).R
        return sum(part.sum(1) for part in parts) + dn.linalg.slogdet(a).logabsdet[:, None]

    return dn.Model(net, dn.Input(2), seed=32, dtype="float64")


def scattered_maxima():
    def net(x):
        h = nn.Dense(3)(x)
        peaks = dn.put_steps(h, dn.times(h) // 2, h, combine="max")
        return peaks.at[:, [0, 0, 1]].max(h)

    return dn.Model(net, dn.Input(2, sequence=True), seed=33, dtype="float64")


MODELS = [tails_and_remainders, integers_over_time, loops, matrices, scattered_maxima]
