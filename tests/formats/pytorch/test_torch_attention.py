"""Masks and biases over a dynamic length, and unmodified `transformers` models."""

import math

import numpy as np
import pytest
from support import assert_close, peer

import dunnock as dn

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 8}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0}


@pytest.fixture
def torch():
    peer("torch").manual_seed(0)
    return peer("torch")


def assert_alone(model, module, sequences):
    expected = [module(x[None])[0].detach().numpy() for x in sequences]
    assert_close(model.predict([x.numpy() for x in sequences]), np.concatenate(expected), 1e-4)


@pytest.mark.parametrize(
    ("kind", "is_causal"), [("band", True), ("table", False), ("blocks", True), ("finite", False)]
)
def test_attention_written_out(torch, kind, is_causal):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("band", torch.ones(40, 40).tril().triu(-2))
            self.table = torch.nn.Parameter(torch.randn(40, 40))

        def forward(self, x):
            n, scores = x.shape[1], 3 * (x @ x.mT / 3).tanh()
            i, j = torch.arange(n)[:, None], torch.arange(n)
            if kind == "band":
                scores = scores.masked_fill(self.band[:n, :n] == 0, -1e9)
            elif kind == "table":
                scores = scores + self.table[:n, :n]
            elif kind == "blocks":
                scores = scores.masked_fill((j > i) | (i // 4 != j // 4), -math.inf)
            else:  # A query whose keys are all hidden spreads its weight over later ones too.
                scores = scores.masked_fill((j > i) | (x[:, None, :, 0] < 0), -1e9)
            return scores.softmax(-1) @ x

    module, sequences = Net(), [torch.randn(n, 4) for n in (21, 1, 6)]
    sequences[0][:2, 0] = -1
    model = dn.from_torch(module, torch.randn(2, 5, 4), time_axis=1, backend="numpy")
    assert_alone(model, module, sequences)
    if is_causal:
        stream = model.stream()
        steps = np.stack([stream(x) for x in sequences[0].numpy()])
        assert_close(steps, module(sequences[0][None])[0].numpy(), 1e-4)
        assert (max(map(np.size, stream.get_state())) <= 8) == (kind == "band")


def test_pooling_and_spectra_along_time(torch):
    class Net(torch.nn.Module):
        def forward(self, sound):
            x = torch.stft(sound, 8, 2, window=torch.hann_window(8), return_complex=True).abs()
            x = torch.nn.functional.max_pool1d(x, 3, 2, 1, ceil_mode=True)
            return torch.nn.functional.avg_pool1d(x, 2, ceil_mode=True).mT

    model = dn.from_torch(Net(), torch.randn(2, 40), time_axis=1)
    assert_alone(model, Net(), [torch.randn(n) for n in range(5, 24)])


def with_lora(module, target):
    peft = peer("peft")
    return peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=[target]))


@pytest.mark.parametrize("kind", ["Bert", "MPNet", "LoRA"])
def test_an_encoder_trains_without_its_padding(torch, kind):
    transformers, name = peer("transformers"), kind.replace("LoRA", "Bert")
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = getattr(transformers, f"{name}Config")(**SIZES, **no_dropout)
    module = getattr(transformers, f"{name}ForSequenceClassification")(config)
    module = with_lora(module, "value") if kind == "LoRA" else module
    ids, lengths, labels = torch.randint(2, 20, (3, 12)), [12, 3, 7], torch.tensor([0, 1, 1])
    mask = (torch.arange(12) < torch.tensor(lengths)[:, None]).long()
    padded = {"input_ids": ids, "attention_mask": mask}
    ragged = {key: [x[n, :k].numpy() for n, k in enumerate(lengths)] for key, x in padded.items()}
    model = dn.from_torch(
        module, padded, time_axis=1, backend="numpy" if kind == "LoRA" else "native"
    )
    trainer = dn.Trainer(
        model, lambda y, labels: dn.losses.cross_entropy(y["logits"], labels), dn.optim.sgd(1.0)
    )
    optimizer = torch.optim.SGD(module.parameters(), 1.0)
    for batch in (ragged, padded, ragged):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(module(**padded).logits, labels)).backward()
        optimizer.step()
        assert trainer.step(batch, labels) == pytest.approx(loss.item(), 1e-4)


@pytest.mark.parametrize("kind", ["GPT2", "Mistral"])
def test_a_decoder_generates_the_same_tokens(torch, kind):
    transformers, prompt = peer("transformers"), torch.tensor([[3, 4, 5]])
    example, fixed = {"input_ids": prompt}, {}
    if kind == "GPT2":
        config = transformers.GPT2Config(
            vocab_size=20, n_embd=16, n_layer=1, n_head=2, use_cache=False, initializer_range=1.0
        )
    else:
        options = {"num_key_value_heads": 2, "sliding_window": 6, "initializer_range": 1.0}
        config, fixed = transformers.MistralConfig(**SIZES, **options), {"attention_mask": 1}
        example["attention_mask"] = torch.ones_like(prompt)
    module = transformers.AutoModelForCausalLM.from_config(config).eval()
    model = dn.from_torch(module, example, time_axis=1)
    expected = module.generate(**example, max_new_tokens=12, do_sample=False, eos_token_id=None)
    found = model.stream(**fixed).generate(prompt[0].numpy(), 12, temperature=0)
    assert found.tolist() == expected[0, 3:].tolist()
    if fixed:
        example["attention_mask"][0, 0] = 0
    assert_close(
        model.predict(example)["logits"][0], module(**example).logits[0].detach().numpy(), 1e-4
    )


def test_index_add_along_time(torch):
    class Net(torch.nn.Module):
        def forward(self, x):
            return x.index_add(1, torch.arange(x.shape[1]) // 2, x.tanh(), alpha=2)

    model = dn.from_torch(Net(), torch.randn(2, 5, 3), time_axis=1, backend="numpy")
    assert_alone(model, Net(), [torch.randn(n, 3) for n in (8, 1, 3)])
