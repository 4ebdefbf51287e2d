"""The caller's part of Horovod's `join`. `exchange/joins.py` has the pipeline's."""

import time
from contextlib import suppress
from dataclasses import replace

import numpy as np

from .._errors import ConfigError, Error
from ..compression.dtypes import named
from ..compression.parse import parse_recorded
from ..exchange import wire
from ..exchange.engine import Engine
from ..exchange.joins import Call
from ..exchange.operations import Operation, Transfer
from ..exchange.signature import SUM, Signature


def stand_by(engine: Engine) -> int:
    """Returns once all workers have called this, with the rank of the last."""
    engine.check()
    if engine.formations:
        raise ConfigError("a job with a minimum of workers has no join(); use an ElasticSampler")
    for operation in engine.pipeline.unfinished():
        operation.future.wait()
    joins, made, under_way = engine.pipeline.join(), dict[str, int](), set[Operation]()
    heard_at = time.monotonic()
    while True:
        joins.news.wait(0.2)
        joins.news.clear()
        engine.check()
        while joins.heard:
            heard_at, call = time.monotonic(), joins.heard.popleft()
            if isinstance(call, int):
                _finish(engine, under_way)
                engine.keep(made)
                engine.restart_unnamed_calls()
                return call
            name = call.signature.name
            if name not in made:
                (made[name],) = engine.pipeline.made([name])
            if engine.rank in engine.members(name) and call.number == made[name]:
                made[name] += 1
                under_way.add(_follow(engine, call))
        _finish(engine, done := {each for each in under_way if each.future.done})
        under_way -= done
        if time.monotonic() - heard_at > engine.timeout:
            engine.fail(f"waited {engine.timeout:g} s (BPSCOMPRESS_TIMEOUT) in join()")


def _follow(engine: Engine, call: Call) -> Operation:
    signature = call.signature
    name = signature.name
    if call.is_encoded:
        engine.fail(
            "has called join(), but cannot stand in for an algorithm that exchanges changes in the "
            "weights. LocalSteps needs no join(), and otherwise add exchange=gradients"
        )
    if signature.call != SUM:  # zeros would be a wrong answer, so all get a MismatchError
        refusal = Transfer(Signature(name, "join()", "object", (), 1), [b""], [0], 0)
        engine.submit(refusal)
        return refusal
    if signature.spec != str(engine.catalog.spec(name)):  # it has had no batch at all
        spec = parse_recorded(name, signature.spec)
        engine.declare(name, replace(spec, min_bytes=signature.min_compress_bytes), revise=True)
    if call.flags & wire.EXTENDS:
        engine.extend(name)
    elif not call.flags & wire.TAKES_BACK:
        engine.keep([name])
    zeros = np.zeros(signature.shape, named(signature.dtype))
    metadata, is_tentative = (zeros.dtype, zeros.shape), bool(call.flags & wire.TENTATIVE)
    operation = engine.sum(
        name, metadata, signature.average, call.lr, announce=False, tentative=is_tentative
    )
    engine.start(operation, zeros)
    return operation


def _finish(engine: Engine, operations: set[Operation]) -> None:
    """What is wrong with a call is for those to hear who have made it."""
    for operation in operations:
        with suppress(Error):
            engine.wait(operation)
    engine.check()
