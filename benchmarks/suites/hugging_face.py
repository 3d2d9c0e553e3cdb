"""Unmodified Hugging Face models through `from_torch`, beside themselves in PyTorch."""

import numpy as np
import torch
import transformers

import dunnock as dn
from benchmarks.timing import duration, medians, print_header, print_row

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODERS = {"distilgpt2": "distilbert/distilgpt2", "llama": "HuggingFaceTB/SmolLM2-135M-Instruct"}
# PyTorch runs its own kernels: those on the Hub are code that would be downloaded and run.
LOADING = {"dtype": torch.float32, "use_kernels": False}
PROMPT, TOKENS = "The dunnock is a small brown bird that", 48
TEXT = "a small brown bird sings in the hedge while rain falls on our quiet garden all day"


def row(work, ours, theirs):
    print_row(work, duration(ours), duration(theirs), f"{theirs / ours:.2f}")


def fine_tuning():
    """AdamW on batches of 16 sentences of 4 to 60 words. PyTorch pads each to its longest."""
    torch.manual_seed(0)
    rng, tokenizer = np.random.default_rng(0), transformers.AutoTokenizer.from_pretrained(ENCODER)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(
        ENCODER, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **LOADING
    ).train()
    batches = []
    for _ in range(4):
        texts = [" ".join(rng.choice(TEXT.split(), n)) for n in rng.integers(4, 61, 16)]
        padded = tokenizer(texts, padding=True, return_tensors="pt")
        ragged = {name: dn.Ragged([*map(np.array, x)]) for name, x in tokenizer(texts).items()}
        batches.append((padded, ragged, rng.integers(0, 2, 16)))

    model = dn.from_torch(module, batches[0][0], time_axis=1)
    trainer = dn.Trainer(
        model, lambda y, labels: dn.losses.cross_entropy(y["logits"], labels), dn.optim.adamw(2e-5)
    )
    optimizer = torch.optim.AdamW(module.parameters(), 2e-5, fused=True)

    def their_step(padded, labels):
        optimizer.zero_grad()
        (loss := module(**padded, labels=torch.from_numpy(labels)).loss).backward()
        optimizer.step()
        return loss.item()

    def ours():
        return [trainer.step(ragged, labels) for _, ragged, labels in batches]

    def theirs():
        return [their_step(padded, labels) for padded, _, labels in batches]

    np.testing.assert_allclose(ours() + ours(), theirs() + theirs(), rtol=1e-4)
    row(
        "A step of fine-tuning all-MiniLM-L6-v2", *(x / len(batches) for x in medians(ours, theirs))
    )


def generation(name):
    module = transformers.AutoModelForCausalLM.from_pretrained(name, **LOADING)
    example = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    prompt = example["input_ids"]
    stream = dn.from_torch(module, {"input_ids": prompt}, time_axis=1).stream()
    options = {
        "max_new_tokens": TOKENS,
        "do_sample": False,
        "eos_token_id": None,
        "pad_token_id": 0,
    }

    def ours():
        stream.reset()
        stream.process(prompt[0, :-1].numpy())
        return stream.generate(prompt[0, -1:].numpy(), TOKENS, temperature=0).tolist()

    @torch.inference_mode()
    def theirs():
        return module.generate(**example, **options)[0, prompt.shape[1] :].tolist()

    assert ours() == theirs()
    row(f"{TOKENS} greedy tokens of {name.partition('/')[2]}", *medians(ours, theirs))


def main(*names, threads=1):
    """The names are minilm, distilgpt2 and llama. It needs `transformers`, and downloads 1 GB."""
    dn.set_threads(threads)
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_header("Work", "dunnock", "PyTorch", "Ratio")
    for name in names or ("minilm", *DECODERS):
        fine_tuning() if name == "minilm" else generation(DECODERS[name])
