"""Small random models and states for the native decoder."""

import dataclasses
import functools
import math

import torch

import layers
from bitkiln._bench import checkpoints
from bitkiln._binding import decoder
from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._layout import Options
from decoder_reference import exact, multiply, normalize

WIDTH = 256
VOCABULARY = 320


def _weight_of(make):
    def weight(k, n):
        stored = make(k, n)
        return Weight.from_tensors(stored.tensors, stored.config, "layer")

    return weight


def _rounded(k, n, bits, group_size):
    return Weight.from_float(torch.randn(n, k) / k**0.5, None, bits, group_size, True)


def _mxfp4(k, n):
    tensors, config = checkpoints.FORMATS["mxfp4"](k, n)
    return Weight.from_tensors(tensors, config, "layer")


# Each makes a Weight of K inputs and N outputs that keeps its inputs at about their size.
FORMATS = {
    "int4": _weight_of(layers.gptq),
    "int4-g32": functools.partial(_rounded, bits=4, group_size=32),
    "int3": functools.partial(_rounded, bits=3, group_size=128),
    "int8": _weight_of(functools.partial(layers.gptq, bits=8)),
    "act-order": _weight_of(functools.partial(layers.gptq, act_order=True)),
    "fp8": _weight_of(layers.fp8),
    "mxfp4": _mxfp4,
    "exl3": _weight_of(layers.exl3),
}


@dataclasses.dataclass(frozen=True)
class Builder:
    """Makes the parts of models on one device. `form` is "dense" or one of FORMATS."""

    device: str
    dtype: torch.dtype

    def place(self, tensor, dtype=None):
        return tensor.to(self.device, dtype or self.dtype).contiguous()

    def norm(self, width=WIDTH, *, offset=0.0, epsilon=1e-6, dtype=None):
        weight = torch.rand(width) + 0.5 - offset
        return decoder.Norm(self.place(weight, dtype), epsilon, offset)

    def matrix(self, inputs, outputs, form="dense", *, bias=False, experts=0, gate_and_up=False):
        shape = (experts, outputs) if experts else (outputs,)
        biases = self.place(torch.randn(shape) / 2) if bias else None
        if form == "dense":
            weight = self.place(torch.randn(outputs, inputs) / inputs**0.5)
            return decoder.Matrix(weight, None, biases)
        weights = [FORMATS[form](inputs, outputs) for _ in range(experts or 1)]
        layer_type = LayerType.of(weights[0], self.device, Options(gate_and_up=gate_and_up))
        stack = torch.zeros(len(weights), layer_type.expert_stride, dtype=torch.uint8)
        for row, weight in zip(stack, weights, strict=True):
            row[: layer_type.nbytes] = layer_type.pack(weight)
        packed = stack if experts else stack[0, : layer_type.nbytes]
        return decoder.Matrix(packed.to(self.device), layer_type.id, biases)

    def stacks(self, inputs, outputs, forms, *, biased=(), **options):
        """`forms` has each expert's format. Those of the `biased` formats have a bias."""
        members = {form: [i for i, own in enumerate(forms) if own == form] for form in forms}
        stacks = tuple(
            self.matrix(inputs, outputs, form, bias=form in biased, experts=len(own), **options)
            for form, own in members.items()
        )
        places = torch.full((len(stacks), len(forms) + 1), -1)
        for row, own in zip(places, members.values(), strict=True):
            row[own] = torch.randperm(len(own))
        mixed = decoder.MixedStacks(stacks, places.to(self.device))
        return mixed if len(stacks) > 1 else stacks[0]

    def projections(self, widths, joins, form, **options):
        """`joins` says how many of the parts each matrix gives."""
        parts = iter(widths)
        outputs = [sum(next(parts) for _ in range(count)) for count in joins]
        return tuple(self.matrix(WIDTH, count, form, **options) for count in outputs)

    def attention(
        self, heads=4, key_heads=2, head_dim=64, *, form="dense", joins=(3,), bias=False, **fields
    ):
        widths = [heads * (2 if fields.get("gated") else 1), key_heads, key_heads]
        inputs = self.projections([head_dim * count for count in widths], joins, form, bias=bias)
        output = self.matrix(heads * head_dim, WIDTH, form, bias=bias)
        # Scores this wide give a few keys most of the weight, so a wrong one shows.
        fields.setdefault("scale", 1.5 / head_dim**0.5)
        return decoder.Attention(inputs, output, heads, key_heads, head_dim, **fields)

    def delta_rule(
        self, key_heads=2, value_heads=4, key_dim=64, value_dim=64, *, taps=4, joins=(4,)
    ):
        values = value_heads * value_dim
        widths = [2 * key_heads * key_dim + values, values, value_heads, value_heads]
        return decoder.DeltaRule(
            self.projections(widths, joins, "dense"),
            self.matrix(values, WIDTH),
            *(key_heads, value_heads, key_dim, value_dim),
            convolution=self.place(torch.randn(widths[0], 1, taps) / taps**0.5),
            a_log=self.place(torch.linspace(-4, -1, value_heads), torch.float32),
            dt_bias=self.place(torch.randn(value_heads) / 2),
            # A head's output may nearly cancel, and a small epsilon would magnify its rounding.
            norm=self.norm(value_dim, epsilon=1e-3, dtype=torch.float32),
        )

    def mlp(
        self, form="dense", *, width=384, joins=(2,), bias=False, experts=0, paired=False, **fields
    ):
        """`paired` packs the input with Options(gate_and_up=True)."""
        options = {"bias": bias, "experts": experts}
        inputs = self.projections([width, width], joins, form, gate_and_up=paired, **options)
        return decoder.Mlp(inputs, self.matrix(width, WIDTH, form, **options), **fields)

    def mixture(self, experts=8, top_k=2, *, renormalizes=True, form="int4", bias=False, **mlp):
        router = self.matrix(WIDTH, experts, bias=bias)
        stacks = self.mlp(form, width=128, bias=bias, experts=experts, **mlp)
        return decoder.Mixture(router, top_k, renormalizes, stacks)

    def mixed_mixture(self, *inner, down, top_k=2, biased=(), **fields):
        """`down` has each expert's format, as `inner` has for gate and up, together or apart."""
        paired = len(inner) == 1 and not fields.get("alternates")
        inputs = tuple(
            self.stacks(WIDTH, 256 // len(inner), forms, biased=biased, gate_and_up=paired)
            for forms in inner
        )
        experts = decoder.Mlp(inputs, self.stacks(128, WIDTH, down, biased=biased), **fields)
        return decoder.Mixture(self.matrix(WIDTH, len(down)), top_k, True, experts)

    def branch(self, body, **fields):
        return decoder.Branch(self.norm(), body, **fields)

    def silent(self, body):
        """A branch that adds nothing."""
        zeros = decoder.Matrix(torch.zeros_like(body.output.weight))
        return self.branch(dataclasses.replace(body, output=zeros))

    def block(self, mixer=None, mlp=None):
        """A branch that is not given is silent."""
        return decoder.Block(mixer or self.silent(self.attention()), mlp or self.silent(self.mlp()))

    def model(self, *blocks, **fields):
        fields.setdefault("embedding", self.place(torch.randn(VOCABULARY, WIDTH)))
        fields.setdefault("norm", self.norm())
        fields.setdefault("head", self.matrix(WIDTH, VOCABULARY))
        return decoder.Model(blocks=blocks, **fields)

    def model_of(self, body):
        """A model whose scores come from this body, beside which the embedding is faint.

        The scores show only the last token's result. The keys and values of a second, silent block
        show that of every token.
        """
        branch = self.branch(body, scale=16.0)
        is_mixer = isinstance(body, (decoder.Attention, decoder.DeltaRule))
        block = self.block(mixer=branch) if is_mixer else self.block(mlp=branch)
        model = self.model(block, self.block())
        if isinstance(body, decoder.Mixture):
            return dataclasses.replace(model, embedding=self._decisive_embedding(branch))
        return model

    def _decisive_embedding(self, branch):
        """Rows whose choice of experts no rounding can change."""
        rows = self.place(torch.randn(16 * VOCABULARY, WIDTH))
        mixture = branch.body
        logits = multiply(mixture.router, normalize(branch.before, exact(rows))).float()
        last_chosen = logits.topk(mixture.top_k).values[:, -1:]
        distances = (logits - last_chosen).abs()
        is_decisive = ((distances == 0) | (distances > 0.06)).all(1)
        return rows[is_decisive.to(self.device)][:VOCABULARY]

    def state(self, model, starts=(0,), *, seen=0, tokens=(1,), rotary=None, shares_rotary=True):
        """For steps of these numbers of `tokens`, after `seen` slots of random keys and values.

        `rotary` gives each table's width. Caches are as small as they may be, and hold NaN wherever
        the steps have no business to read.
        """
        batch, slots = len(starts), seen + sum(tokens) + 1
        mixers = [block.mixer.body for block in model.blocks]
        if rotary is None:
            rotary = [min((getattr(mixer, "head_dim", 64) for mixer in mixers), default=64)]
        angles = [torch.rand(1 if shares_rotary else batch, slots, w // 2) * 7 for w in rotary]
        return decoder.State(
            tokens=torch.randint(len(model.embedding), (batch, slots)).to(self.device),
            lengths=self.place(torch.full([batch], seen), torch.int32),
            starts=self.place(torch.tensor(starts), torch.int32),
            rotary=tuple(
                self.place(torch.cat([a.cos(), a.sin()], 2), torch.float32) for a in angles
            ),
            caches=tuple(
                self._key_value_cache(mixer, starts, seen, tokens)
                if isinstance(mixer, decoder.Attention)
                else self._delta_rule_cache(mixer, batch)
                for mixer in mixers
            ),
        )

    def _key_value_cache(self, attention, starts, seen, tokens):
        window = attention.window or math.inf
        places = min(seen + sum(tokens), window + max(tokens) - 1)
        capacity = math.ceil(places / decoder.CACHE_GRAIN) * decoder.CACHE_GRAIN
        shape = (2, len(starts), attention.key_heads, capacity, attention.head_dim)
        both = torch.full(shape, math.nan)
        for sequence, start in enumerate(starts):
            visible = torch.arange(min(max(start, seen + 1 - window), seen), seen) % capacity
            both[:, sequence, :, visible] = torch.randn(2, shape[2], len(visible), shape[4])
        return decoder.KeyValueCache(*(self.place(part.clone()) for part in both))

    def _delta_rule_cache(self, rule, batch):
        taps, channels = rule.convolution.shape[2], 2 * rule.key_dim + rule.value_dim
        history = torch.zeros(batch, rule.value_heads, taps - 1, channels)
        state = torch.zeros(batch, rule.value_heads, rule.key_dim, rule.value_dim)
        return decoder.DeltaRuleCache(self.place(history), self.place(state, torch.float32))
