"""A character LSTM on Shakespeare, which carries its state between batches and then writes."""

import data
import numpy as np

import dunnock as dn
from dunnock import nn

HIDDEN, STREAMS, STEPS = 128, 32, 64


class Writer(nn.Layer):
    def __init__(self, characters):
        super().__init__()
        self.characters = characters
        self.lstm, self.head = nn.LSTM(HIDDEN), nn.Dense(characters)

    def forward(self, ids, h, c):
        outputs, (h, c) = self.lstm.scan(dn.one_hot(ids, self.characters), (h, c))
        return {"logits": self.head(outputs), "h": h, "c": c}


def loss(output, following):
    return dn.losses.cross_entropy(output["logits"], following)


def blank_state(*batch):
    return {"h": np.zeros((*batch, HIDDEN)), "c": np.zeros((*batch, HIDDEN))}


def train_epoch(trainer, ids):
    """Truncated backpropagation: each batch continues the streams where the last one left them."""
    streams = ids[: len(ids) // STREAMS * STREAMS].reshape(STREAMS, -1)
    state, losses = blank_state(STREAMS), []
    for start in range(0, streams.shape[1] - STEPS, STEPS):
        window = streams[:, start : start + STEPS + 1]
        inputs = {"ids": window[:, :-1], **state}
        value, output = trainer.step(inputs, window[:, 1:], return_output=True)
        state = {name: output[name] for name in state}
        losses.append(value)
    return np.mean(losses)


def write(model, alphabet, prompt, length, rng, temperature=0.7):
    stream, text = model.stream(**blank_state()), prompt
    for character in prompt[:-1]:
        stream(alphabet.index(character))
    for _ in range(length):
        logits = stream(alphabet.index(text[-1]))["logits"]
        text += alphabet[np.argmax(logits / temperature + rng.gumbel(size=len(logits)))]
    return text


def main():
    arguments = data.parse(data.parser(__doc__, epochs=10))
    text = data.shakespeare(arguments.data)
    letters, ids = np.unique(list(text), return_inverse=True)
    train, held_out = np.split(ids, [int(0.95 * len(ids))])

    inputs = {"ids": dn.Input((), dtype="int32", sequence=True)}
    inputs |= {"h": dn.Input(HIDDEN), "c": dn.Input(HIDDEN)}
    model = dn.Model(Writer(len(letters)), inputs, seed=arguments.seed)
    train = train[: arguments.limit]
    rate = dn.optim.cosine_decay(1e-2, arguments.epochs * len(train) // (STREAMS * STEPS))
    trainer = dn.Trainer(model, loss, dn.optim.adam(rate), clip_norm=5.0)
    for epoch in range(1, arguments.epochs + 1):
        print(f"Epoch {epoch}: training loss {train_epoch(trainer, train):.3f}")

    scores = trainer.evaluate({"ids": [held_out[:-1]], **blank_state(1)}, [held_out[1:]])
    print(f"Loss on the last 5%: {scores['loss']:.3f} nats\n")
    print(write(model, "".join(letters), "ROMEO:", 400, np.random.default_rng(arguments.seed)))


if __name__ == "__main__":
    main()
