"""Times the training step of a PyTorch module through the Python package."""

import argparse
import json

import sluice
from harness import median_step_ms
from pytorch_models import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    args = parser.parse_args()

    model = build(args.model)
    batch = dict(zip(("input", "target"), model.batch(args.batch), strict=True))
    optimizer = {"sgd": {"lr": 1e-3, "momentum": 0.9}}
    program = sluice.compile(model.module, batch, optimizer=optimizer, device=args.device)
    print(json.dumps({"step_ms": median_step_ms(lambda: program.step(**batch), args.steps)}))


if __name__ == "__main__":
    main()
