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


MODELS = [tails_and_remainders, integers_over_time, loops]
