"""The measured models that no package provides. Which tensors stay alive is part of each."""

import math

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, POSITIONS, DROPOUT = 768, 12, 12, 1024, 0.1


class ContrastiveClip(nn.Module):
    def __init__(self, clip):
        super().__init__()
        self.clip = clip
        self.log_scale = nn.Parameter(torch.ones((), device="cuda"))

    def forward(self, **inputs):
        output = self.clip(**inputs)
        pair = output.image_embeds, output.text_embeds
        target = torch.arange(len(pair[0]), device="cuda")
        scores = [one @ other.T * self.log_scale.exp() for one, other in (pair, pair[::-1])]
        return sum(functional.cross_entropy(each, target) for each in scores) / 2


class SpelledOutNorm(nn.LayerNorm):
    def forward(self, x):
        centre, spread = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, correction=0)
        standard = (x - centre) / (spread + self.eps).sqrt()
        return self.weight * standard + self.bias


class SpelledOutGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


class SpelledOutAttention(nn.Module):
    def __init__(self, kept_mask):
        super().__init__()
        self.inward = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.outward = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("future", torch.ones(POSITIONS, POSITIONS) if kept_mask else None)

    def forward(self, x):
        key, query, value = (f(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in self.inward)
        scores = query @ key.mT
        if self.future is None:
            future = torch.ones(POSITIONS, POSITIONS, dtype=torch.bool, device=x.device).triu(1)
        else:
            future = self.future.bool()
        scores.masked_fill_(future, -math.inf)
        shares = (scores / math.sqrt(WIDTH // HEADS)).softmax(-1)
        shares = functional.dropout(shares, DROPOUT, self.training)
        return self.outward((shares @ value).transpose(1, 2).flatten(2))


class FusedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inward = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.outward = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.inward(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            *heads, dropout_p=DROPOUT * self.training, is_causal=True
        )
        return self.outward(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, attention, activation, norm):
        super().__init__()
        wide = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), activation, nn.Linear(4 * WIDTH, WIDTH))
        self.branches = nn.ModuleList([attention, wide])
        self.norms = nn.ModuleList([norm(WIDTH), norm(WIDTH)])

    def forward(self, x):
        for norm, branch in zip(self.norms, self.branches, strict=True):
            x = functional.dropout(branch(norm(x)), DROPOUT, self.training) + x
        return x


class PlainGpt(nn.Module):
    """GPT-2 small with an untied head, as Sebastian Raschka measured it."""

    VOCABULARY = 50257

    def __init__(self, native_layers, fused_attention, kept_mask):
        super().__init__()
        norm = nn.LayerNorm if native_layers else SpelledOutNorm
        activation = nn.GELU("tanh") if native_layers else SpelledOutGelu()
        self.words = nn.Embedding(self.VOCABULARY, WIDTH)
        self.places = nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.Sequential()
        for _ in range(LAYERS):
            attention = FusedAttention() if fused_attention else SpelledOutAttention(kept_mask)
            self.blocks.append(Block(attention, activation, norm))
        self.norm = norm(WIDTH)
        self.head = nn.Linear(WIDTH, self.VOCABULARY, bias=False)

    def forward(self, text):
        words, places = self.words(text), self.places(torch.arange(POSITIONS, device=text.device))
        x = functional.dropout(words + places, DROPOUT, self.training)
        x = self.blocks(x)
        x = self.norm(x)
        return self.head(x)
