"""Holds `advise` against `bench exchange`: each prediction for one host, over the measured time.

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
    return json.loads(subprocess.run(words, capture_output=True, check=True).stdout)


def main() -> None:
    print(f"{'':48}" + "".join(f"{codec:>20}" for codec in CODECS))
    for setup in sys.argv[1:] or SETUPS:
        print(f"{setup:48}", end="")
        # One codec at a time, so that the machine's speed has little time to change.
        for codec in CODECS:
            advice = ask(f"advise {setup} --codec {codec} --compute 0 --optimizer sgd")
            measured = ask(f"bench exchange {setup} --codec {codec} --peers none --steps 7")
            ours, real = advice["predictions"][-1]["one_host_ms"], measured["systems"][0]["ms"]
            print(f"{f'{ours:.0f} / {real:.0f} = {ours / real:.2f}':>20}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
