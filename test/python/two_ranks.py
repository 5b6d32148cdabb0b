"""Each rank starts from other weights, and saves what it has after three steps."""

import sys

import sluice
import torch
from models import Tagger

torch.manual_seed(0)
batch = {"input": torch.randint(7, (6, 5)), "target": torch.randint(7, (6, 5))}
torch.manual_seed(sluice.rank())
net = Tagger()
program = sluice.compile(
    net,
    batch,
    optimizer={"sgd": {"lr": 0.1, "momentum": 0.9}},
    parallel={"shard": "optimizer", "sync_batch_norm": True},
)
program.step(**batch)
program.step(6, **{name: tensor[program.rows(6)] for name, tensor in batch.items()})
program.step(**batch)
net.load_state_dict(program.weights())
results = net.state_dict() | program.predict(input=batch["input"][:3])
torch.save(results, f"{sys.argv[1]}/{sluice.rank()} of {sluice.ranks()}")
