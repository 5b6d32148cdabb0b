"""Models that a bare export gets wrong."""

import torch
from torch import nn
from torch.nn import functional


class VqVae(nn.Module):
    """With a straight-through estimator, and counts of its codes' use that follow the data."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 4, 1))
        self.codes = nn.Embedding(16, 4)
        self.codes.weight.data.mul_(0.2)
        self.decoder = nn.ConvTranspose2d(4, 3, 4, 2, 1)
        self.register_buffer("usage", torch.ones(16))

    def forward(self, x):
        z = self.encoder(x).permute(0, 2, 3, 1)
        nearest = (z.unsqueeze(-2) - self.codes.weight).pow(2).sum(-1).argmin(-1)
        if self.training:
            shares = functional.one_hot(nearest, 16).float().mean((0, 1, 2))
            self.usage.data.mul_(0.99).add_(shares, alpha=0.01)
        code = self.codes(nearest)
        image = self.decoder((z + (code - z).detach()).permute(0, 3, 1, 2))
        apart = functional.mse_loss(code, z.detach()) + 0.25 * functional.mse_loss(z, code.detach())
        return {"image": image, "loss": functional.mse_loss(image, x) + apart}


class Tagger(nn.Module):
    """With a padding row, a tie, a frozen layer, an unused one, a teacher, and batch norms in both modes."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4, padding_idx=0)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.teacher = nn.Linear(4, 4)
        self.norm, self.fixed_norm = nn.BatchNorm1d(5), nn.BatchNorm1d(5).eval()
        self.lstm = nn.LSTM(4, 2, num_layers=2, bidirectional=True, batch_first=True)
        self.mix, self.twin = nn.Linear(4, 4), nn.Linear(4, 4)
        self.twin.weight = self.mix.weight
        self.head = nn.Linear(4, 7)

    def forward(self, ids):
        x = self.frozen(self.embed(ids))
        with torch.no_grad():
            hint = self.teacher(x)
        x, _ = self.lstm(self.fixed_norm(self.norm(x + hint)))
        return self.head(self.twin(self.mix(x).tanh()))
