"""A Llama with random weights, for timing a verify step with nothing but torch.

It does an engine's matrix products and reads an engine's bytes. Its KV cache is not paged, and its
small operations are not fused, so it takes somewhat longer than an engine would.
"""

from dataclasses import dataclass

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN builds a plan for every shape, and the plain path would hold all the scores in memory.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
NORM_EPS = 1e-5
ROPE_THETA = 500_000


@dataclass(frozen=True)
class Shape:
    """By default Llama 3.1 8B's, under the names of a Transformers config."""

    num_hidden_layers: int = 32
    hidden_size: int = 4096
    intermediate_size: int = 14_336
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 128_256


class Model:
    """Weights, and a pool that holds one layer's keys and values of `pool_tokens` tokens."""

    def __init__(self, shape, pool_tokens, dtype, device):
        def normal(*size, std=0.02):
            return torch.empty(size, dtype=dtype, device=device).normal_(std=std)

        def ones():
            return torch.ones(shape.hidden_size, dtype=dtype, device=device)

        self.shape, hidden, size = shape, shape.hidden_size, shape.head_dim
        heads, kv_heads = shape.num_attention_heads, shape.num_key_value_heads
        self.embedding, self.head = (normal(shape.vocab_size, hidden) for _ in range(2))
        self.norm = ones()
        self.layers = [
            {
                "attention_norm": ones(),
                "qkv": normal((heads + 2 * kv_heads) * size, hidden),
                "out": normal(hidden, heads * size),
                "mlp_norm": ones(),
                "gate_up": normal(2 * shape.intermediate_size, hidden),
                "down": normal(hidden, shape.intermediate_size),
            }
            for _ in range(shape.num_hidden_layers)
        ]
        self.pool = [normal(pool_tokens, kv_heads, size, std=1) for _ in range(2)]

    @property
    def parameters(self):
        in_layers = [weight for layer in self.layers for weight in layer.values()]
        return sum(weight.numel() for weight in (self.embedding, self.head, self.norm, *in_layers))

    @property
    def kv_bytes_per_token(self):
        return len(self.layers) * sum(half[0].nbytes for half in self.pool)

    def cache(self, layer, batch, length):
        """A layer's keys and values, each [batch, length, KV heads, head size].

        Layers take turns through the pool, so a step fits even where its whole cache would not.
        The pool is far larger than a GPU's L2, so each layer still reads from memory.
        """
        tokens = batch * length
        start = layer % (len(self.pool[0]) // tokens) * tokens
        return [half[start : start + tokens].unflatten(0, (batch, length)) for half in self.pool]


class Step:
    """`batch` requests, each with `width` new rows after `context` cached tokens."""

    def __init__(self, model, batch, width, context):
        self._model, self._rows, self._context = model, (batch, width), context
        device, dtype, size = model.head.device, model.head.dtype, model.shape.head_dim
        self.token_ids = torch.randint(model.shape.vocab_size, (batch * width,), device=device)
        self._sampled = torch.empty_like(self.token_ids)
        frequencies = ROPE_THETA ** -(torch.arange(0, size, 2) / size)
        angles = torch.arange(context, context + width)[:, None, None] * frequencies
        self._cos = torch.cat([angles.cos(), angles.cos()], dim=-1).to(device, dtype)
        self._sin = torch.cat([-angles.sin(), angles.sin()], dim=-1).to(device, dtype)

    def __call__(self):
        """Returns the logits, [batch * width, vocabulary], after taking each row's argmax."""
        model = self._model
        x = functional.embedding(self.token_ids, model.embedding)
        for index, layer in enumerate(model.layers):
            qkv = functional.linear(_normed(x, layer["attention_norm"]), layer["qkv"])
            x.addmm_(self._attend(qkv, index), layer["out"].T)
            gate_up = functional.linear(_normed(x, layer["mlp_norm"]), layer["gate_up"])
            gate, up = gate_up.chunk(2, dim=-1)
            x.addmm_(functional.silu(gate).mul_(up), layer["down"].T)
        logits = functional.linear(_normed(x, model.norm), model.head)
        torch.argmax(logits, dim=-1, out=self._sampled)
        return logits

    def _attend(self, qkv, layer):
        """From [rows, (heads + 2 KV heads) * head size] to [rows, heads * head size]."""
        shape, (batch, width) = self._model.shape, self._rows
        heads, kv_heads, size = shape.num_attention_heads, shape.num_key_value_heads, shape.head_dim
        qk, v = qkv.view(batch, width, -1, size).split([heads + kv_heads, kv_heads], dim=2)
        qk = torch.addcmul(qk * self._cos, qk.roll(size // 2, dims=-1), self._sin)
        q, k = qk.split([heads, kv_heads], dim=2)
        keys, values = self._model.cache(layer, batch, self._context + width)
        keys[:, self._context :] = k
        values[:, self._context :] = v
        # The heads of a group become more query rows, so that the cache is read once, as in an
        # engine's decode kernel. That leaves out the mask among the new rows, which saves no time.
        q = q.unflatten(2, (kv_heads, -1)).transpose(1, 2).reshape(batch, kv_heads, -1, size)
        with sdpa_kernel(ATTENTION):
            out = functional.scaled_dot_product_attention(
                q, keys.transpose(1, 2), values.transpose(1, 2)
            )
        return out.unflatten(2, (width, -1)).transpose(1, 2).reshape(batch * width, -1)


def _normed(x, weight):
    return functional.rms_norm(x, weight.shape, weight, NORM_EPS)
