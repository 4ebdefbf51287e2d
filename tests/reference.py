"""The arithmetic of docs/compression.md in NumPy, sharing no code with the package."""

import hashlib
from fractions import Fraction

import numpy as np

F = np.float32


def through_values(x, values):
    if values == "bfloat16":
        bits = x.view(np.uint32).astype(np.uint64)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).astype(np.uint32).view(F)
        return np.where(np.isinf(rounded), (bits >> 16 << 16).astype(np.uint32).view(F), rounded)
    if values == "float16" and x.any():
        exponent = int(np.frexp(np.abs(x).max())[1]) - 15
        halves = np.ldexp(x.astype(np.float64), -exponent).astype(np.float16)
        limit = 32752 if exponent == 113 else np.inf
        return np.ldexp(halves.clip(-limit, limit).astype(np.float64), exponent).astype(F)
    return x


def splitmix(key, counter):
    z = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def hashed(text):
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def random_positions(n, k, key):
    offset, edges = splitmix(key, 0) * n >> 64, [j * n // k for j in range(k + 1)]
    return [
        (offset + edges[j] + (splitmix(key, j + 1) * (edges[j + 1] - edges[j]) >> 64)) % n
        for j in range(k)
    ]


def chances(n, key):
    z = np.arange(n, dtype=np.uint32) + np.uint32(key % 2**32)
    z = (z ^ z >> 16) * np.uint32(0x85EBCA6B) + np.uint32(key >> 32)
    z = (z ^ z >> 13) * np.uint32(0xC2B2AE35)
    return ((z ^ z >> 16) >> 8) / 2**24


def dithered(x, params, key):
    k, size = params["k"], np.abs(x)
    norm = size.max()
    if params.get("normalize") == "l2":
        norm = F(min(np.linalg.norm(x.astype(np.float64)), float(np.finfo(F).max)))
    share = size / (norm or F(1))
    if params.get("partition") == "natural":
        ladder = np.r_[0, 2.0 ** np.arange(1 - k, 2)]
        below = np.searchsorted(ladder, share, "right") - 1
        rest = (share - ladder[below]) / (ladder[below + 1] - ladder[below])
    else:
        ladder = np.arange(k + 2, dtype=F) / F(k)
        rest, below = np.modf(share * F(k))
    return (
        np.copysign(ladder[below.astype(int) + (chances(x.size, key) < rest)].astype(F), x) * norm
    )


def quantized(x, bits):
    most, scale = F(2 ** (bits - 1) - 1), np.abs(x).max()
    return np.rint(x / (scale or F(1)) * most) * (F(1) / most) * scale


def signs(x, scaling):
    scale = F(np.abs(x).mean(dtype=np.float64) if scaling else 1)
    return np.where(x < 0, -scale, scale)


def chunk(x, k, bits, gain):
    """One block of the codec `chunked`."""
    n, size, low = x.size, np.abs(x), (x.size // k).bit_length() - 1
    fixed, in_low_bits = 1 + low + bits, min(2 * k * (2**low - 1) // 5, n - k)
    room = -(-max(k * fixed + (n - k - in_low_bits >> low), fixed + (n - 1 >> low)) // 8) * 8

    def largest(among, count):
        return np.sort(among[np.argsort(-size[among], kind="stable")[:count]])

    def mean(among):
        return np.cumsum(size[among], dtype=np.float64)[-1] / among.size if among.size else 0.0

    kept = largest(np.flatnonzero(x), k)
    kept = kept[size[kept] >= F(mean(kept) / 2)]
    excess = kept.size * fixed + (np.diff(kept, prepend=-1) - 1 >> low).sum() - room
    if excess > 0:
        kept = largest(kept, max(kept.size + -excess // (fixed - 1), 1))
    y, is_large = np.zeros_like(x), (size[kept].astype(np.float64) > mean(kept)) & (bits == 2)
    for part in (kept[is_large], kept[~is_large]):
        magnitude = np.array([min(mean(part) * gain, float(np.finfo(F).max))], F)
        y[part] = np.copysign(through_values(magnitude, "bfloat16"), x[part])
    return y


def count_of(k, n):
    return max(int(Fraction(str(k)) * n), 1) if k < 1 else min(k, n)


def by_block(function, x, block, *arguments):
    return np.concatenate([function(x[i : i + block], *arguments) for i in range(0, x.size, block)])


def ternary(x):
    """What examples/own_codec is meant to do."""
    size = np.abs(x)
    large = size > 0.7 * size.mean(dtype=np.float64)
    return np.sign(x) * large * F(size[large].mean(dtype=np.float64) if large.any() else 0)


def through_codec(x, params, name="", partition=0, round_number=0, rank=0):
    """decode(encode(x)). A server's rank is -1."""
    key = splitmix(hashed(f"{params.get('seed', 0)}/{partition}/{name}"), round_number)
    compressor, values = params.get("compressor", "none"), params.get("values")
    if compressor == "none":
        return through_values(x, values)
    if compressor == "onebit":
        return by_block(signs, x, params.get("block", x.size), params.get("scaling"))
    if compressor == "quantize":
        return by_block(quantized, x, params.get("block", 256), params.get("bits", 8))
    if compressor == "dithering":
        return dithered(x, params, splitmix(key, rank + 1))
    if compressor == "ternary":
        return ternary(x)
    if compressor == "chunked":
        block = min(params.get("block", 4096), x.size)
        k, more = count_of(params["k"], block), (params.get("bits", 1), params.get("gain", 1))
        return by_block(lambda part: chunk(part, max(k * part.size // block, 1), *more), x, block)
    k = count_of(params["k"], x.size)
    if compressor == "topk":
        kept = np.argsort(-np.abs(x), kind="stable")[:k]
    else:
        kept = random_positions(x.size, k, key)
    y = np.zeros_like(x)
    y[kept] = through_values(x[kept], values)
    return y


class End:
    """A worker's or a server's side of one tensor."""

    def __init__(self, params, size, step, name="", rank=0):
        self.params, self.step, self.name, self.rank = params, step, name, rank
        self.m, self.e = np.zeros(size, F), np.zeros(size, F)
        self.lr, self.round = None, 0

    def send(self, g, lr=None):
        g = g.astype(F).ravel()
        if "momentum" in self.params:
            mu = F(self.params["mu"])
            self.m = mu * self.m + g
            g = g + mu * self.m
        feedback = "ef" in self.params and lr != 0
        x = g + F(self.lr / lr if self.lr and lr else 1) * self.e if feedback else g
        parts = [
            through_codec(x[at : at + self.step], self.params, self.name, i, self.round, self.rank)
            for i, at in enumerate(range(0, x.size, self.step))
        ]
        decoded = np.concatenate(parts)
        if feedback:
            self.e = x - decoded
        self.lr, self.round = lr or self.lr, self.round + 1
        return decoded


class Exchange:
    def __init__(self, params, workers, size, step, name):
        self.workers = [End(params, size, step, name, rank) for rank in range(workers)]
        no_momentum = {key: value for key, value in params.items() if key != "momentum"}
        self.server = End(no_momentum, size, step, name, -1)
        self.has_codec = params.get("compressor", "none") != "none"

    def push_pull(self, gradients, lr=None, average=True, workers=None):
        """Where each gradient is a host's sum, there are more `workers` than gradients."""
        total = sum(worker.send(g, lr) for worker, g in zip(self.workers, gradients, strict=True))
        divisor = F((workers or len(gradients)) if average else 1)
        if self.has_codec:
            return self.server.send(total, lr) / divisor
        return self.server.send(total / divisor, lr)


def gradient(size, *seed):
    return np.random.default_rng(seed).standard_normal(size, F)


# A new codec joins the conformance suite and the exchange's tests with a line here.
CODECS = {
    "none": {},
    "float16": {"values": "float16"},
    "bfloat16": {"values": "bfloat16"},
    "onebit": {"compressor": "onebit", "scaling": True},
    "signs": {"compressor": "onebit"},
    "topk": {"compressor": "topk", "k": 0.01},
    "topk-count": {"compressor": "topk", "k": 7},
    "topk-most": {"compressor": "topk", "k": 0.75, "values": "bfloat16"},
    "topk-float16": {"compressor": "topk", "k": 0.1, "values": "float16"},
    "randomk": {"compressor": "randomk", "k": 0.03, "seed": 5},
    "randomk-float16": {"compressor": "randomk", "k": 0.3, "values": "float16"},
    "onebit-blocks": {"compressor": "onebit", "scaling": True, "block": 256},
    "onebit-odd-blocks": {"compressor": "onebit", "scaling": True, "block": 45},
    "quantize": {"compressor": "quantize"},
    "quantize-4": {"compressor": "quantize", "bits": 4},
    "quantize-odd-blocks": {"compressor": "quantize", "bits": 4, "block": 77},
    "dithering": {"compressor": "dithering", "k": 4, "seed": 3},
    "dithering-natural": {"compressor": "dithering", "k": 3, "partition": "natural"},
    "dithering-l2": {"compressor": "dithering", "k": 300, "normalize": "l2"},
    "chunked": {"compressor": "chunked", "k": 0.045, "gain": 1.5},
    "chunked-long": {"compressor": "chunked", "k": 0.044, "block": 2**20},
    "chunked-odd-blocks": {"compressor": "chunked", "k": 9, "bits": 2, "block": 77},
    "own": {"compressor": "ternary"},
}
# Error feedback cannot bring back what these drop, so no test expects it to.
WITHOUT_FEEDBACK = ["signs"]
STATEFUL = {"ef": "vanilla", "momentum": "nesterov", "mu": 0.9}
