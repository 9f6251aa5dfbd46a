"""The program of a rank other than 0, on a simulated GPU of its own."""

import sys

import msgspec

from bench.checkpoints import random_model
from bench.simulator import Arithmetic, Card, simulate
from engine._runner.ranks import follower


def main() -> None:
    card, arithmetic, log = msgspec.json.decode(sys.argv[1], type=tuple[Card, Arithmetic, str])
    with simulate(card, arithmetic) as gpu, open(log, "a", buffering=1) as violations:
        gpu.on_violation = lambda message: print(f"{message}, on another rank", file=violations)
        if arithmetic is Arithmetic.NEVER:
            random_model.install_without_values()
        follower.main()


if __name__ == "__main__":
    main()
