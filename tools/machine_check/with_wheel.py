"""usage: with_wheel.py DEVICE. Trains a module through the installed package, and again in PyTorch."""

import sys

import sluice
import torch

device = sys.argv[1]
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
x, y = torch.randn(64, 16), torch.arange(64) % 4
batch = {"input": x, "target": y}
program = sluice.compile(net, batch, loss="cross_entropy", optimizer={"sgd": {"lr": 0.1}}, device=device)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(5):
    program.step(input=x.to(device), target=y.to(device))
    optimizer.zero_grad()
    torch.autograd.backward(torch.nn.functional.cross_entropy(net(x), y))
    optimizer.step()
torch.testing.assert_close(dict(program.weights()), dict(net.state_dict()))
