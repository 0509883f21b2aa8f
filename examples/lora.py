"""Fine-tunes a model with LoRA and optax, saves it, and loads it again.

python examples/lora.py tuned
python examples/lora.py tuned-4bit --quantize affine4
"""

import jax
import optax
import typer
from flax import nnx

import gatework as gw

TEXTS = [
    "Q: What is gatework?\nA: A JAX library that runs hybrid language models.",
    "Q: What does gatework round?\nA: Exactly what you ask it to, and nothing else.",
    "Q: Where does gatework run?\nA: On GPUs, TPUs and CPUs.",
]


def add_adapters(model, layers, rank):
    """Each adapter starts at zero, beside a linear layer that stays as it is."""
    rngs = nnx.Rngs(0)
    for layer in model.layers[-layers:]:
        base = layer.mixer.out
        layer.mixer.out = nnx.LoRA(
            base.in_features, rank, base.out_features, base_module=base, rngs=rngs
        )


def loss_of(model, tokens, mask):
    return -gw.log_probs(model, tokens, mask=mask).sum() / mask[:, 1:].sum()


def train(model, tokens, mask, steps, learning_rate):
    """Gives the trained model, and the loss before each step."""
    structure, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
    optimizer = optax.adam(learning_rate)

    @jax.jit
    def step(adapters, state, frozen):
        def loss(adapters):
            return loss_of(nnx.merge(structure, adapters, frozen), tokens, mask)

        value, gradients = jax.value_and_grad(loss)(adapters)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, updates), state, value

    state, losses = optimizer.init(adapters), []
    for index in range(steps):
        adapters, state, loss = step(adapters, state, frozen)
        losses.append(float(loss))
        print(f"step {index}: loss {loss:.3f}")
    return nnx.merge(structure, adapters, frozen), losses


def main(
    folder: str,
    source: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quantize: str | None = None,
    layers: int = 8,
    rank: int = 8,
    steps: int = 20,
    learning_rate: float = 2e-2,
):
    model, tokenizer = gw.load(source, dtype="float32", quantize=quantize)
    batch = tokenizer(TEXTS, padding=True, return_tensors="np")
    tokens, mask = batch["input_ids"], batch["attention_mask"] == 1

    add_adapters(model, layers, rank)
    model, losses = train(model, tokens, mask, steps, learning_rate)
    gw.save(folder, model, tokenizer)

    model, tokenizer = gw.load(folder)
    losses.append(float(loss_of(model, tokens, mask)))
    print(f"loaded again: loss {losses[-1]:.3f}")
    print(gw.generate(model, tokenizer, "Q: What is gatework?\nA:", max_new_tokens=12).text)
    return losses


if __name__ == "__main__":
    typer.run(main)
