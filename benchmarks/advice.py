"""Holds `advise` against `bench exchange`: each prediction for one host, over the measured time.

Each figure is the middle one of three pairs, since the machine's speed drifts between the two.

    python benchmarks/advice.py
"""

import json
import subprocess
import sys

SETUPS = [
    "--model resnet50 --link 1gbit -n 2",
    "--model resnet50 --link loopback -n 2",
    "--model resnet50 --link 10gbit -n 2 --no-secret",
    "--model resnet50 --link 1gbit -n 4 -s 2",
    "--model resnet50 --link 1gbit -n 3 --colocate",
    "--model transformer --link 2gbit -n 2",
]
CODECS = ["none", "quantize-4", "onebit", "topk-1%"]


def ask(command: str) -> dict:
    words = [sys.executable, "-m", "bpscompress", *command.split(), "--json"]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"\n`bpscompress {command}` failed:\n{done.stderr}")
    return json.loads(done.stdout)


def ratio(setup: str, codec: str) -> float:
    advice = ask(f"advise {setup} --codec {codec} --compute 0 --optimizer sgd")
    measured = ask(f"bench exchange {setup} --codec {codec} --peers none --steps 7")
    return advice["predictions"][-1]["one_host_ms"] / measured["systems"][0]["ms"]


def main() -> None:
    print(f"{'':48}" + "".join(f"{codec:>22}" for codec in CODECS))
    for setup in sys.argv[1:] or SETUPS:
        print(f"{setup:48}", end="")
        for codec in CODECS:
            least, middle, most = sorted(ratio(setup, codec) for _ in range(3))
            print(f"{f'{middle:.2f} ({least:.2f} to {most:.2f})':>22}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
