"""Fine-tunes a model with LoRA and optax, saves the adapters for PEFT, and loads them again.

python examples/lora.py tuned
python examples/lora.py tuned-4bit --quantize affine4
"""

import optax
import typer
from flax import nnx

import gatework as gw

TEXTS = [
    "Q: What is gatework?\nA: A JAX library that runs hybrid language models.",
    "Q: What does gatework round?\nA: Exactly what you ask it to, and nothing else.",
    "Q: Where does gatework run?\nA: On GPUs, TPUs and CPUs.",
]


def loss_of(model, tokens, mask):
    return -gw.log_probs(model, tokens, mask=mask).sum() / mask[:, 1:].sum()


@nnx.jit
def step(model, optimizer, tokens, mask):
    only_adapters = nnx.DiffState(0, nnx.LoRAParam)
    loss, gradients = nnx.value_and_grad(loss_of, argnums=only_adapters)(model, tokens, mask)
    optimizer.update(model, gradients)
    return loss


def train(model, tokens, mask, steps, learning_rate):
    """Changes the model's adapters, and gives the loss before each step."""
    optimizer, losses = nnx.Optimizer(model, optax.adam(learning_rate), wrt=nnx.LoRAParam), []
    for index in range(steps):
        losses.append(float(step(model, optimizer, tokens, mask)))
        print(f"step {index}: loss {losses[-1]:.3f}")
    return losses


def main(
    folder: str,
    source: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quantize: str | None = None,
    layers: int = 4,
    rank: int = 8,
    dropout: float = 0.0,
    steps: int = 20,
    learning_rate: float = 5e-3,
):
    model, tokenizer = gw.load(source, dtype="float32", quantize=quantize)
    batch = tokenizer(TEXTS, padding=True, return_tensors="np")
    tokens, mask = batch["input_ids"], batch["attention_mask"] == 1

    last = [f"layers.{index}.*" for index in range(len(model.layers))[-layers:]]
    model = gw.lora.add(model, rank=rank, alpha=2 * rank, names=last, dropout=dropout)
    losses = train(model, tokens, mask, steps, learning_rate)
    gw.save(folder, model, format="peft")

    model, tokenizer = gw.load(source, dtype="float32", quantize=quantize, adapter=folder)
    losses.append(float(loss_of(model, tokens, mask)))
    print(f"loaded again: loss {losses[-1]:.3f}")
    print(gw.generate(model, tokenizer, "Q: What is gatework?\nA:", max_new_tokens=12).text)
    return losses


if __name__ == "__main__":
    typer.run(main)
