"""Sets the JSON of `bench kernels --device cuda` against its targets, and exits with 1 on a miss.

python benchmarks/gpu_targets.py results.json
"""

import json
import sys
from pathlib import Path

TARGETS = [
    ("onebit", "encode", "kernels, against a += b", 0.7),
    ("topk-1%", "encode", "kernels, against a += b", 0.7),
    ("onebit", "compress", "compress(), against a += b", 0.5),
    ("topk-1%", "compress", "compress(), against a += b", 0.5),
    ("topk-1%", "against_torch_topk", "kernels, against torch.topk", 3),
    ("onebit", "against_host", "compress(), against the host", 5),
    ("topk-1%", "against_host", "compress(), against the host", 5),
]


def main() -> int:
    results, missed = json.loads(Path(sys.argv[1]).read_text()), False
    base = {row["codec"]: row for row in results["rows"] if results["base"].items() <= row.items()}
    for codec, key, what, least in TARGETS:
        found = base.get(codec, {}).get(key)
        verdict = "not measured" if found is None else f"{found:.2f}" + " MISSED" * (found < least)
        print(f"{codec:8} {what:29} at least {least:<4} {verdict}")
        missed |= found is not None and found < least
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
