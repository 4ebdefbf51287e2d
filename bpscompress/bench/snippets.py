"""The lines that `advise` gives to paste, for each framework."""

import json

from ..compression.parse import parse_spec
from ..compression.spec import Spec
from .presets import as_params

LOOP = "...  # your training loop, as it is"

_TORCH, _KERAS = "import bpscompress.torch as bps", "import bpscompress.keras as bps"
_GLUON = "import bpscompress.mxnet as bps  # before mxnet"
_GLUON_START = _GLUON, "bps.init()", "bps.broadcast_parameters(net.collect_params())"
_TRAINER = "trainer = bps.DistributedTrainer(net.collect_params(), optimizer, optimizer_params,"
_SHORT_NAMES = ("fp16", "bf16", "int8", "int4")


def keywords(spec: Spec, has_momentum: bool) -> dict[str, object]:
    """The settings as a dict, with the optimizer's momentum in front of the codec if that helps."""
    params: dict[str, object] = {
        key: int(value) if value.isdecimal() else True if value == "true" else value
        for key, value in as_params(spec).items()
    }
    return params | {"momentum": "nesterov"} if spec.ef and has_momentum else params


def for_gradients(framework: str, spec: Spec, has_momentum: bool) -> list[str]:
    params = keywords(spec, has_momentum)
    moved = "momentum" in params
    codec = next((x for x in _SHORT_NAMES if parse_spec("", x) == spec), spec.as_settings())
    settings = _literal(codec + " momentum=nesterov" * moved)
    declared = ", ".join(f"{key}={_literal(value)}" for key, value in params.items())
    return {
        "pytorch": [
            _TORCH,
            "bps.init()",
            "bps.broadcast_parameters(model.state_dict())",
            "optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters(),",
            f"    compression_params={settings})",
        ],
        "ddp": [
            _TORCH,
            f"state = bps.HookState(model, {settings}, optimizer=optimizer)",
            "model.register_comm_hook(state, bps.compression_hook)",
        ],
        "keras": [
            _KERAS,
            "bps.init()",
            f"optimizer = bps.DistributedOptimizer(optimizer, compression_params={settings})",
            "model.compile(optimizer, loss, jit_compile=False)",
            "model.fit(x, y, callbacks=[bps.callbacks.BroadcastGlobalVariablesCallback(0)])",
        ],
        "gluon": [*_GLUON_START, _TRAINER, f"    compression_params={settings})"],
        "numpy": [
            "import bpscompress as bps",
            "bps.init()",
            f"bps.declare(name, {declared}{', mu=0.9' * moved})",
            "bps.push_pull(gradient, name)  # in each step",
        ],
    }[framework]


def for_local_steps(framework: str, every: int | str) -> list[str]:
    setting = f"every={_literal(every)}"
    in_torch = [_TORCH, f"with bps.LocalSteps(model, optimizer, {setting}):", f"    {LOOP}"]
    return {
        "pytorch": in_torch,
        "ddp": in_torch,
        "keras": [
            _KERAS,
            "model.compile(optimizer, loss)",
            f"model.fit(x, y, callbacks=[bps.callbacks.LocalStepsCallback({setting})])",
        ],
        "gluon": [*_GLUON_START, _TRAINER, f"    {setting})", LOOP, "trainer.finish()"],
    }[framework]


def _literal(value: object) -> str:
    return "True" if value is True else json.dumps(value)
