"""A character transformer on Shakespeare, by nanoGPT's recipe for a CPU. It then writes."""

import data
import numpy as np

import dunnock as dn
from dunnock import nn

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12


class GPT(nn.Layer):
    def __init__(self, characters):
        super().__init__()
        self.tokens = nn.Embedding(characters, WIDTH, init=nn.init.normal(0.02))
        self.positions = nn.Embedding(CONTEXT, WIDTH, init=nn.init.normal(0.02))
        blocks = (nn.TransformerBlock(HEADS, 4 * WIDTH, causal=True) for _ in range(LAYERS))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm())

    def forward(self, ids):
        return self.tokens.attend(self.blocks(self.tokens(ids) + self.positions(dn.times(ids))))


def trainer_for(model, steps):
    warm_up = max(steps // 20, 1)
    rate = dn.optim.warm_up(dn.optim.cosine_decay(1e-3, steps - warm_up, final=1e-4), warm_up)
    matrices, others = (dn.optim.adamw(rate, betas=(0.9, 0.99), weight_decay=d) for d in (0.1, 0))
    optimizers = {n: matrices if w.ndim == 2 else others for n, w in model.get_weights().items()}
    return dn.Trainer(model, dn.losses.cross_entropy, optimizers, clip_norm=1.0)


def passages(ids, starts):
    """The inputs, and for each of their steps the character that follows."""
    windows = ids[starts[:, None] + np.arange(CONTEXT + 1)]
    return windows[:, :-1], windows[:, 1:]


def write(model, prompt, length, rng):
    """The learned positions end at `CONTEXT`, so a full stream begins again from its last half."""
    stream, ids = model.stream(), list(prompt)
    while len(ids) < length:
        recent = ids[-CONTEXT // 2 :]
        stream.reset()
        ids.extend(stream.generate(recent, CONTEXT // 2, temperature=0.8, top_k=20, seed=rng))
    return ids


def main():
    options = data.parser(__doc__, epochs=None)
    options.add_argument("--steps", type=int, default=2000)
    arguments = data.parse(options)
    text = data.shakespeare(arguments.data)
    letters, ids = np.unique(list(text), return_inverse=True)
    train, held_out = np.split(ids, [int(0.9 * len(ids))])
    train, held_out = train[: arguments.limit], held_out[: arguments.limit]

    declared = dn.Input((), dtype="int32", sequence=True)
    model = dn.Model(GPT(len(letters)), declared, seed=arguments.seed)
    trainer, rng = trainer_for(model, arguments.steps), np.random.default_rng(arguments.seed)
    losses = []
    for step in range(1, arguments.steps + 1):
        losses.append(
            trainer.step(*passages(train, rng.integers(len(train) - CONTEXT, size=BATCH)))
        )
        if step % 250 == 0:
            print(f"Step {step}: training loss {np.mean(losses[-250:]):.3f}", flush=True)

    scores = trainer.evaluate(*passages(held_out, np.arange(0, len(held_out) - CONTEXT, CONTEXT)))
    print(f"Loss on the last tenth: {scores['loss']:.3f} nats\n")
    model.save(arguments.output / "gpt.safetensors")
    print("".join(letters[write(model, letters.searchsorted(list("ROMEO:")), 400, rng)]))


if __name__ == "__main__":
    main()
