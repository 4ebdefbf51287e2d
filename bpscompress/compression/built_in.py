"""The table of built-in codecs: all that Python knows about each.

The parser, `Spec` and the choice of kernels work from this table alone. docs/adding-a-codec.md
shows how to add an entry.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict

from .keys import Amount, Choice, Key, Real, Switch, Value, Whole


class KernelParameters(TypedDict, total=False):
    """The fields of `Format` in csrc/kernels.h that a codec may set."""

    k: int
    block: int
    levels: int
    scaling: bool
    natural: bool
    l2: bool
    settings: Sequence[float]  # up to four numbers that only this codec's kernels understand


@dataclass(frozen=True, kw_only=True)
class CodecInfo:
    """One entry of the table. Its functions get the value of each of `keys` as a keyword argument.

    Attributes:
        keys: The codec's own keys, in the order in which a spec's text has them.
        kernel: Returns the kernel's parameters for a partition. Its first argument is the
            partition's size `n`, which may be 0.
        needs_feedback: Whether it drops part of its input, which error feedback can send later.
        random: Whether it draws random numbers. It then takes `seed`, and gets `Format::key`.
        sends_floats: Whether it sends elements as floats. It then takes `values` for their type.
        preserves_nonzero: Whether only an input of zeros decodes to all zeros.
        suits_adam: Whether Adam trains on its gradients nearly as well as on its updates.
        cuda: Whether csrc/cuda/ has its kernels. If not, arrays on a GPU go through the host.
        has_kernel: False for a method that an algorithm runs on whole tensors.
        aliases: Other names for the codec, each with the keys that it implies.
        adjust: Applies rules that involve several keys, and returns the values that they change.
        feedback_caution: Returns why these values train badly with error feedback, or None.
        paper: Where the method was published.
    """

    keys: tuple[Key, ...] = ()
    kernel: Callable[..., KernelParameters] = lambda n: {}
    needs_feedback: bool | Callable[..., bool] = False
    random: bool = False
    sends_floats: bool = False
    preserves_nonzero: bool = False
    suits_adam: bool = True
    cuda: bool = False
    has_kernel: bool = True
    aliases: Mapping[str, Mapping[str, Value]] = field(default_factory=dict)
    adjust: Callable[..., Mapping[str, Value]] = lambda **values: {}
    feedback_caution: Callable[..., str | None] = lambda **values: None
    paper: str = ""


def _onebit_caution(scaling: bool, block: int | None) -> str | None:
    if scaling:
        return None
    return (
        "onebit with error feedback needs scaling=True: a magnitude of 1 swamps the residual, and "
        "training suffers"
    )


def _dithering_caution(k: int, partition: str, normalize: str) -> str | None:
    if k > 1 and normalize != "l2":
        return None
    return (
        "dithering with one level or normalize='l2' adds more noise than error feedback can take "
        "back, and training suffers; leave ef off, or use quantize"
    )


def _numbered(name: str, first: str, second: str) -> Choice:
    """BytePS's attributes give these choices as 0 or 1."""
    numbers = {"0": first, "1": second}
    return Choice(name, (first, second), numbers, default=first, hides_default=True)


_BLOCK = Whole("block", "a whole number of elements, from 1", range(1, 2**63))
# Linear levels end at 16 bits, and natural ones at the smallest normal float32.
_LEVELS = "a whole number of levels, from 1 to"
_NATURAL_LEVELS = Whole("k", f"{_LEVELS} 127", range(1, 128))

BUILT_IN: dict[str, CodecInfo] = {
    "none": CodecInfo(
        sends_floats=True,
        preserves_nonzero=True,
        cuda=True,
        aliases={
            **{name: {"values": "float16"} for name in ("fp16", "float16", "half")},
            **{name: {"values": "bfloat16"} for name in ("bf16", "bfloat16")},
        },
    ),
    "onebit": CodecInfo(
        keys=(Switch("scaling", recommended=True), _BLOCK),
        # Without scaling there is no scale for a block to share.
        adjust=lambda scaling, block: {} if scaling else {"block": None},
        kernel=lambda n, scaling, block: {"scaling": scaling, "block": min(block or 0, n)},
        needs_feedback=True,
        feedback_caution=_onebit_caution,
        suits_adam=False,
        preserves_nonzero=True,
        cuda=True,
        aliases={"1bit": {}, "sign": {}},
        paper="Karimireddy et al., 2019. Error Feedback Fixes SignSGD and other Gradient "
        "Compression Schemes. arXiv:1901.09847",
    ),
    "topk": CodecInfo(
        keys=(Amount("k", default="1%"),),
        kernel=lambda n, k: {"k": Amount.of(k, n)},
        needs_feedback=lambda k: k != "100%",
        suits_adam=False,
        sends_floats=True,
        preserves_nonzero=True,
        cuda=True,
        paper="Stich et al., 2018. Sparsified SGD with Memory. arXiv:1809.07599",
    ),
    "randomk": CodecInfo(
        keys=(Amount("k", default="1%"),),
        kernel=lambda n, k: {"k": Amount.of(k, n)},
        needs_feedback=lambda k: k != "100%",
        suits_adam=False,
        random=True,
        sends_floats=True,
        cuda=True,
        paper="Stich et al., 2018. Sparsified SGD with Memory. arXiv:1809.07599",
    ),
    "dithering": CodecInfo(
        keys=(
            Whole("k", f"{_LEVELS} 32767, or 127 natural ones", range(1, 32768), required=True),
            _numbered("partition", "linear", "natural"),
            _numbered("normalize", "max", "l2"),
        ),
        adjust=lambda k, partition, normalize: (
            {"k": _NATURAL_LEVELS.convert(k)} if partition == "natural" else {}
        ),
        kernel=lambda n, k, partition, normalize: {
            "levels": k,
            "natural": partition == "natural",
            "l2": normalize == "l2",
        },
        feedback_caution=_dithering_caution,
        random=True,
        cuda=True,
        paper="Alistarh et al., 2017. QSGD. arXiv:1610.02132. Natural levels: Horvath et al., "
        "2019. Natural Compression for Distributed Deep Learning. arXiv:1905.10988",
    ),
    "quantize": CodecInfo(
        keys=(
            Whole("bits", "4 or 8", (4, 8), default=8),
            replace(_BLOCK, default=256, hides_default=True),
        ),
        kernel=lambda n, bits, block: {"levels": 2 ** (bits - 1) - 1, "block": min(block, n)},
        needs_feedback=True,
        preserves_nonzero=True,
        cuda=True,
        aliases={
            "int8": {"bits": 8},
            "8bit": {"bits": 8},
            "int4": {"bits": 4},
            "4bit": {"bits": 4},
        },
        paper="A scale for each block, as in Dettmers et al., 2021. 8-bit Optimizers via "
        "Block-wise Quantization. arXiv:2110.02861",
    ),
    "chunked": CodecInfo(
        keys=(
            Amount("k", default="4.5%"),
            Whole("bits", "1 or 2", (1, 2), default=1),
            Whole(
                "block", "from 1 to 1048576", range(1, 2**20 + 1), default=4096, hides_default=True
            ),
            Real("gain", "from 1 to 1.9", lambda x: 1 <= x <= 1.9, default=1.0, hides_default=True),
        ),
        kernel=lambda n, k, bits, block, gain: {
            "block": min(block, n),
            "settings": [Amount.of(k, min(block, n)), bits, gain],
        },
        needs_feedback=True,
        suits_adam=False,
        cuda=True,
        paper="Top-k in chunks with quantized values, as in Sarfi et al., 2025. Communication "
        "Efficient LLM Pre-training with SparseLoCo. arXiv:2508.15706",
    ),
    "powersgd": CodecInfo(
        keys=(Whole("rank", "a whole number from 1 to 1024", range(1, 1025), default=4),),
        needs_feedback=True,
        has_kernel=False,
        aliases={"lowrank": {}},
        paper="Vogels et al., 2019. PowerSGD. arXiv:1905.13727",
    ),
}
