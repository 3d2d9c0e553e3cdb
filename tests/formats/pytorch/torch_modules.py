"""Small PyTorch modules that differ in kind, written as their users write them."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from fuzz.modules import Reversal, Spike


class Block(nn.Module):
    def __init__(self, width, heads, fused):
        super().__init__()
        self.heads, self.fused = heads, fused
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 24), nn.GELU(), nn.Linear(24, width))
        self.register_buffer("seen", torch.tril(torch.ones(1, 1, 16, 16)))

    def forward(self, x):
        b, t, c = x.shape
        parts = self.qkv(self.first(x)).split(c, 2)
        q, k, v = (part.view(b, t, self.heads, -1).transpose(1, 2) for part in parts)
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
            y = scores.masked_fill(self.seen[:, :, :t, :t] == 0, -math.inf).softmax(-1) @ v
        x = x + self.out(y.transpose(1, 2).contiguous().view(b, t, c))
        return x + self.mlp(self.second(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(11, 8), nn.Embedding(16, 8)
        self.blocks = nn.Sequential(Block(8, 2, True), Block(8, 2, False))
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids) + self.places(torch.arange(ids.size(1)))))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 8, padding_idx=0)
        layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, ids):
        padding = (ids == 0) & (torch.arange(ids.shape[1]) > 0)
        return self.encoder(self.table(ids), src_key_padding_mask=padding).mean(1)


def unit(inputs, outputs, size, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 4, 3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        self.body, self.shortcut = unit(4, 8, 3, 2), unit(4, 8, 1, 2)
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.body(x)
        y += self.shortcut(x)
        return self.fc(torch.flatten(self.pool(y.relu_()), 1))


class MobileNetV2(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 4, 3, 2), nn.ReLU6(True))
        wide = unit(4, 8, 1), nn.ReLU6(True), unit(8, 8, 3, groups=8), nn.ReLU6(True)
        self.inverted, self.classifier = nn.Sequential(*wide, unit(8, 4, 1)), nn.Linear(4, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.classifier((x + self.inverted(x)).mean([2, 3]))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding="same"), nn.GroupNorm(2, 4), nn.SiLU())
        self.middle = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
        self.up, self.out = nn.ConvTranspose2d(4, 2, 2, 2), nn.Conv2d(14, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(F.avg_pool2d(skip, 2))
        larger = [F.interpolate(low, scale_factor=2, mode=m) for m in ("nearest", "bilinear")]
        return self.out(torch.cat([skip, self.up(low), *larger], 1))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        y, (h, _) = self.lstm(x)
        steps = self.head(y.reshape(-1, 8)).view(x.shape[0], -1, 2)
        return steps + self.head(torch.cat([h[-2], h[-1]], 1))[:, None]


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 6), nn.Tanh())
        self.body[0].bias.requires_grad_(False)
        self.actor, self.critic = nn.Linear(6, 3), nn.Linear(6, 1)

    def forward(self, state):
        features = self.body(state)
        return self.actor(features).log_softmax(-1), self.critic(features).squeeze(-1)


class TemporalConvolutions(nn.Module):
    """Causal in both of the usual ways."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3))
        self.second, self.slope = nn.Conv1d(4, 2, 2, padding=2, dilation=2), nn.PReLU(4)

    def forward(self, x):
        return self.second(self.slope(self.first(F.pad(x, (2, 0)))))[:, :, :-2]


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.history = nn.Embedding(11, 4), nn.GRU(3, 4, batch_first=True)

    def forward(self, item, history):
        y, _ = self.history(history)
        return {"score": F.cosine_similarity(self.items(item), y[:, -1])}


class Autoencoder(nn.Sequential):
    def __init__(self):
        encoder = nn.Flatten(), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ELU(), nn.RMSNorm(8)
        super().__init__(*encoder, nn.Unflatten(1, (2, 2, 2)), nn.ConvTranspose2d(2, 1, 3, 2, 1, 1))


class Spiking(nn.Module):
    """Leaky integrate-and-fire neurons, for five steps."""

    def __init__(self):
        super().__init__()
        self.current, self.readout = nn.Linear(8, 16), nn.Linear(16, 3)

    def forward(self, x):
        potential = count = 0
        for _ in range(5):
            potential = 0.8 * potential + self.current(x)
            spikes = Spike.apply(potential - 1)
            potential, count = potential - spikes.detach(), count + spikes
        return {"label": self.readout(count / 2)}


class DomainAdversarial(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.label, self.domain = nn.Linear(16, 3), nn.Linear(16, 2)

    def forward(self, x):
        features = self.features(x)
        return {"label": self.label(features), "domain": self.domain(Reversal.apply(features, 0.5))}
