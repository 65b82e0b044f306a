"""The steps of a bitkiln._binding.decoder.Model in plain float64 torch, on the CPU."""

import math

import torch
import torch.nn.functional as F

from bitkiln._binding import decoder
from bitkiln._binding.layer_type import LayerType


def exact(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True)


def normalize(norm, x):
    if norm is None:
        return x
    mean_square = x.square().mean(-1, keepdim=True)
    return x * (mean_square + norm.epsilon).rsqrt() * (norm.offset + exact(norm.weight))


def soft_cap(x, cap):
    return cap * (x / cap).tanh() if cap else x


def rotate(heads, table):
    """heads [tokens, heads, head_dim], and table [tokens, width]."""
    half = table.shape[-1] // 2
    cosines, sines = table[:, None, :half], table[:, None, half:]
    low, high, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([low * cosines - high * sines, high * cosines + low * sines, rest], -1)


def activate(mlp, gate, up):
    if mlp.activation == "clamped_swiglu":
        gate, up = gate.clamp(max=mlp.limit), up.clamp(-mlp.limit, mlp.limit)
        return gate * (mlp.alpha * gate).sigmoid() * (up + 1)
    if mlp.activation == "gelu_tanh":
        return F.gelu(gate, approximate="tanh") * up
    return getattr(F, mlp.activation)(gate) * up


def dense_weight(matrix, expert=None):
    if matrix.layer_type is None:
        return exact(matrix.weight)
    layer_type = LayerType.with_id(matrix.layer_type)
    packed = matrix.weight if expert is None else matrix.weight[expert, : layer_type.nbytes]
    return layer_type.unpack(packed).dequantize(torch.float32).double()


def multiply(matrix, x, expert=None):
    if isinstance(matrix, decoder.MixedStacks):
        place, stack = matrix.places[:, expert].max(0)
        return multiply(matrix.stacks[stack], x, int(place))
    y = x @ dense_weight(matrix, expert).T
    if matrix.bias is None:
        return y
    return y + exact(matrix.bias if expert is None else matrix.bias[expert])


def project(matrices, x, expert=None):
    return torch.cat([multiply(matrix, x, expert) for matrix in matrices], -1)


def run_mlp(mlp, x, expert=None):
    both = project(mlp.inputs, x, expert)
    gate, up = (both[..., ::2], both[..., 1::2]) if mlp.alternates else both.chunk(2, -1)
    return multiply(mlp.output, activate(mlp, gate, up), expert)


def run_mixture(mixture, x):
    logits = multiply(mixture.router, x)
    # Rounding makes equal rows of the router tie, in whatever order their products were added.
    ids = logits.float().argsort(dim=-1, descending=True, stable=True)[..., : mixture.top_k]
    weights = logits.softmax(-1).gather(-1, ids)
    if mixture.renormalizes:
        weights = weights / weights.sum(-1, keepdim=True)
    y = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        uses = (ids == expert).any(-1)
        y[uses] += weights[ids == expert][:, None] * run_mlp(mixture.experts, x[uses], expert)
    if mixture.shared is None:
        return y
    gate = 1 if mixture.shared_gate is None else multiply(mixture.shared_gate, x).sigmoid()
    return y + gate * run_mlp(mixture.shared, x)


class Reference:
    """Starts from a copy of a State, and keeps its own caches, which have the State's shapes."""

    def __init__(self, model, state):
        self.model = model
        self.tokens = state.tokens.cpu().clone()
        self.lengths, self.starts = state.lengths.tolist(), state.starts.tolist()
        self.rotary = [exact(table).expand(len(self.tokens), -1, -1) for table in state.rotary]
        self.caches = [type(cache)(*map(exact, vars(cache).values())) for cache in state.caches]

    def step(self, tokens=1, embeddings=None):
        """Returns the scores after each sequence's last token."""
        model = self.model
        if embeddings is None:
            slots = torch.tensor(self.lengths)[:, None] + torch.arange(tokens)
            residual = exact(model.embedding)[self.tokens.gather(1, slots)] * model.embedding_scale
        else:
            residual = exact(embeddings)
        for block, cache in zip(model.blocks, self.caches, strict=True):
            for branch in (block.mixer, block.mlp):
                y = self._run_body(branch.body, normalize(branch.before, residual), cache)
                residual = residual + branch.scale * normalize(branch.after, y)
        self.lengths = [length + tokens for length in self.lengths]
        logits = multiply(model.head, normalize(model.norm, residual[:, -1]))
        return soft_cap(logits * model.logit_scale, model.logit_cap)

    def _run_body(self, body, x, cache):
        if isinstance(body, decoder.Mlp):
            return run_mlp(body, x)
        if isinstance(body, decoder.Mixture):
            return run_mixture(body, x)
        mix = self._attend if isinstance(body, decoder.Attention) else self._run_delta_rule
        parts = project(body.inputs, x)
        mixed = [mix(body, own, cache, sequence) for sequence, own in enumerate(parts)]
        return multiply(body.output, torch.stack(mixed))

    def _attend(self, attention, parts, cache, sequence):
        tokens, size, capacity = len(parts), attention.head_dim, cache.keys.shape[2]
        slots = self.lengths[sequence] + torch.arange(tokens)
        key_width = attention.key_heads * size
        queries, keys, values = parts.split([parts.shape[1] - 2 * key_width, *[key_width] * 2], 1)
        queries = queries.view(tokens, attention.heads, -1)
        gates = queries[..., size:].sigmoid() if attention.gated else 1
        queries = normalize(attention.query_norm, queries[..., :size])
        keys = normalize(attention.key_norm, keys.view(tokens, -1, size))
        if attention.rotary is not None:
            table = self.rotary[attention.rotary][sequence, slots]
            queries, keys = rotate(queries, table), rotate(keys, table)
        cache.keys[sequence][:, slots % capacity] = keys.transpose(0, 1)
        cache.values[sequence][:, slots % capacity] = values.view(tokens, -1, size).transpose(0, 1)

        window, end = attention.window or math.inf, int(slots[-1]) + 1
        seen = torch.arange(min(max(self.starts[sequence], int(slots[0]) + 1 - window), end), end)
        keys, values = (part[sequence][:, seen % capacity] for part in (cache.keys, cache.values))
        queries = queries.unflatten(1, (attention.key_heads, -1))
        scores = torch.einsum("tkgd,ksd->kgts", queries, keys) * attention.scale
        age = slots[:, None] - seen
        scores = soft_cap(scores, attention.soft_cap)
        scores = scores.masked_fill((age < 0) | (age >= window), -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if attention.sinks is not None:
            total = total.logaddexp(exact(attention.sinks).view(attention.key_heads, -1, 1, 1))
        y = torch.einsum("kgts,ksd->tkgd", (scores - total).exp(), values).flatten(1, 2) * gates
        y[slots < self.starts[sequence]] = 0
        return y.flatten(1)

    def _run_delta_rule(self, rule, parts, cache, sequence):
        tokens, heads = len(parts), rule.value_heads
        key_width, value_width = rule.key_heads * rule.key_dim, heads * rule.value_dim

        def by_value_head(channels):
            """[n, channels of q, k and v] as [value heads, n, 2 * key_dim + value_dim]."""
            q, k, v = channels.split([key_width, key_width, value_width], 1)
            key_head = torch.arange(heads) // (heads // rule.key_heads)
            q, k = (part.unflatten(1, (-1, rule.key_dim))[:, key_head] for part in (q, k))
            return torch.cat([q, k, v.unflatten(1, (heads, -1))], 2).transpose(0, 1)

        qkv, z, b, a = parts.split([2 * key_width + value_width, value_width, heads, heads], 1)
        is_real = self.lengths[sequence] + torch.arange(tokens) >= self.starts[sequence]
        inputs = torch.cat([cache.history[sequence], by_value_head(qkv * is_real[:, None])], 1)
        cache.history[sequence] = inputs[:, tokens:]
        taps = by_value_head(exact(rule.convolution)[:, 0].T)
        decays = (-exact(rule.a_log).exp() * F.softplus(a + exact(rule.dt_bias))).exp()
        state, outputs = cache.state[sequence], []
        for token in range(tokens):
            mixed = F.silu((inputs[:, token : token + taps.shape[1]] * taps).sum(1))
            q, k, v = mixed.split([rule.key_dim, rule.key_dim, rule.value_dim], 1)
            q, k = (part * (part.square().sum(1, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
            state *= decays[token, :, None, None]
            change = b[token, :, None].sigmoid() * (v - torch.einsum("hk,hkv->hv", k, state))
            state += k[:, :, None] * change[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q, state) / rule.key_dim**0.5)
        return normalize(rule.norm, torch.stack(outputs)).flatten(1) * F.silu(z)
