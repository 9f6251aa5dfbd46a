"""Runs a rank other than 0, as a process with a simulated GPU of its own."""

import sys

import msgspec

from bench.checkpoints import random_model
from bench.simulator import Arithmetic, Card, simulate
from engine._runner.ranks import follower


def main() -> None:
    """Follow rank 0, and append each violation to the file that it reads."""
    card, arithmetic, log_path = msgspec.json.decode(sys.argv[1], type=tuple[Card, Arithmetic, str])
    with simulate(card, arithmetic) as gpu, open(log_path, "a", buffering=1) as violations:
        gpu.on_violation = lambda message: print(f"{message}, on another rank", file=violations)
        if arithmetic is Arithmetic.NEVER:
            random_model.install_without_values()
        follower.main()


if __name__ == "__main__":
    main()
