"""A worker that takes local steps on NumPy arrays, and says in lines of JSON how it stands.

    python trainee.py [SETTINGS_AS_JSON]

It trains until it has taken "steps", or until the file "stop" appears in its folder.
"""

import hashlib
import json
import os
import sys
import time

import numpy as np

import bpscompress as bps
from bpscompress.algorithms import Parameter, Recipe, Tensor, UpdateRule
from bpscompress.compression.parse import parse_spec
from bpscompress.frontend.local import LocalRun, settings_for_changes


class Values(Tensor):
    def __init__(self, array):
        self.array = array

    def read(self):
        return self.array

    def write(self, values):
        self.array[...] = values

    def start(self, engine, sum_for):
        raise NotImplementedError("local steps exchange no gradient")


class Weights(Parameter):
    def __init__(self, name, array, codec):
        self.name, self._array, self._codec = name, array, codec
        self.moment = np.zeros(3, "f4")

    def weights(self):
        return Values(self._array)

    def gradient(self):
        raise NotImplementedError("local steps exchange no gradient")

    def compression(self):
        return parse_spec(self.name, settings_for_changes(self._codec))

    def update_rule(self):
        return UpdateRule("Adam")

    def optimizer_state(self):
        return {"moment": Values(self.moment)}


def fingerprint(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]


class Trainee:
    def __init__(self, size=60_000, codec=None, pause=0.01, **recipe):
        bps.init()
        self.seat, self.pause = bps.rank(), pause
        self.weights = np.random.default_rng(os.getpid() * (self.seat > 0)).random(size, "f4")
        halves = np.array_split(self.weights, 2)
        self.parameters = [Weights(name, x, codec) for name, x in zip("ab", halves, strict=True)]
        self.run = LocalRun(bps.default_job(), Recipe(**recipe))
        self.run.start([self.parameters], [], [])

    def step(self, update=None):
        time.sleep(self.pause)
        self.run.before_step(0)
        noise = np.random.default_rng([self.seat, self.run.step]).random(len(self.weights), "f4")
        self.weights += -0.05 * (self.weights - noise) if update is None else update
        self.parameters[0].moment += 1
        self.run.after_step(0)

    def agreed(self):
        with self.run.agreed():
            return self.weights.copy()

    def say(self, event):
        own = {"event": event, "seat": self.seat, "pid": os.getpid(), "time": time.time()}
        own |= {"step": self.run.step, "rank": bps.rank(), "size": bps.size()}
        if formations := bps.default_job().engine.formations:
            own["version"] = formations.version
        print(json.dumps(own | {"agreed": fingerprint(self.agreed())}), flush=True)


def main(steps=10**9, stop="stop", **settings):
    trainee = Trainee(**settings)
    trainee.say("start")
    while trainee.run.step < steps and not os.path.exists(stop):
        trainee.step()
        trainee.say("step")
    trainee.run.finish()
    trainee.say("end")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]) if sys.argv[1:] else {})
