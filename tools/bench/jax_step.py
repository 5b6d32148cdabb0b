"""Times a training step of GPT-2 124M or SmolLM2-135M's shape in JAX, with AdamW in f32 on the CPU."""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from harness import median_step_ms
from jax import numpy as jnp

Tree = Any  # Arrays, in lists and dicts.
Model = tuple[Tree, Callable[[Tree, Tree], Tree]]  # The weights, and what the head takes for some tokens.
HEAD_SIZE = 64
RANDOM = np.random.default_rng(0)


def matrix(rows: int, columns: int) -> Tree:
    return 0.02 * jnp.array(RANDOM.standard_normal((rows, columns), np.float32))


def in_heads(x: Tree) -> Tree:
    return x.reshape(*x.shape[:2], -1, HEAD_SIZE)


def attend(q: Tree, k: Tree, v: Tree) -> Tree:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*q.shape[:2], -1)


def rms_norm(x: Tree, scale: Tree) -> Tree:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale


def gpt2() -> Model:
    width = 768
    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layers = [[(matrix(*size), jnp.zeros(size[1])) for size in sizes] for _ in range(12)]
    norms = [(jnp.ones(width), jnp.zeros(width)) for _ in range(25)]

    def body(weights: Tree, tokens: Tree) -> Tree:
        def norm(x: Tree, index: int) -> Tree:
            scale, shift = weights["norms"][index]
            return rms_norm(x - x.mean(-1, keepdims=True), scale) + shift

        def linear(x: Tree, layer: Tree) -> Tree:
            return x @ layer[0] + layer[1]

        x = weights["table"][tokens] + weights["places"][: tokens.shape[1]]
        for index, (qkv, out, up, down) in enumerate(weights["layers"]):
            x += linear(attend(*map(in_heads, jnp.split(linear(norm(x, 2 * index), qkv), 3, -1))), out)
            x += linear(jax.nn.gelu(linear(norm(x, 2 * index + 1), up)), down)
        return norm(x, -1)

    return {
        "table": matrix(50257, width),
        "places": matrix(1024, width),
        "layers": layers,
        "norms": norms,
    }, body


def llama() -> Model:
    width, keys, inner = 576, 192, 1536
    sizes = [*((width, columns) for columns in (width, keys, keys, width, inner, inner)), (inner, width)]
    layers = [[matrix(*size) for size in sizes] for _ in range(30)]

    def body(weights: Tree, tokens: Tree) -> Tree:
        angles = jnp.arange(tokens.shape[1])[:, None, None] / 1e5 ** (jnp.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def turned(x: Tree) -> Tree:
            first, second = jnp.split(in_heads(x), 2, -1)
            return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

        x, norms = weights["table"][tokens], iter(weights["norms"])
        for q, k, v, out, gate, up, down in weights["layers"]:
            y = rms_norm(x, next(norms))
            x += attend(turned(y @ q), turned(y @ k), in_heads(y @ v)) @ out
            y = rms_norm(x, next(norms))
            x += (jax.nn.silu(y @ gate) * (y @ up)) @ down
        return rms_norm(x, next(norms))

    return {
        "table": matrix(49152, width),
        "layers": layers,
        "norms": [jnp.ones(width) for _ in range(61)],
    }, body


def train(body: Callable[[Tree, Tree], Tree], state: Tree, tokens: Tree, targets: Tree) -> Tree:
    def loss(weights: Tree) -> Tree:
        logits = body(weights, tokens) @ weights["table"].T
        return (
            jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
        ).mean()

    weights, means, squares, count = state
    gradients, count = jax.grad(loss)(weights), count + 1
    means = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, means, gradients)
    squares = jax.tree.map(lambda old, new: 0.999 * old + 0.001 * new * new, squares, gradients)

    def update(weight: Tree, mean: Tree, square: Tree) -> Tree:
        direction = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
        return weight - 1e-4 * (direction + 0.01 * weight)

    return jax.tree.map(update, weights, means, squares), means, squares, count


def main() -> None:
    models = {"gpt2": gpt2, "llama": llama}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    for name in ("--batch", "--length", "--steps"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()
    weights, body = models[args.model]()
    tokens, targets = jnp.array(RANDOM.integers(len(weights["table"]), size=(2, args.batch, args.length)))
    state = weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.zeros(())
    compiled = jax.jit(partial(train, body), donate_argnums=0)

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, tokens, targets))

    print(json.dumps({"step_ms": median_step_ms(step, args.steps), "jax": jax.__version__}))


if __name__ == "__main__":
    main()
