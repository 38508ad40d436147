"""Engines whose jobs are stopped or killed by a signal."""

import os
import signal
import time
from dataclasses import dataclass, replace

from engine import Engine


def with_fixed_steps(config):
    """Under `auto`, how many steps a job takes depends on the clock."""
    if config.speculation != "auto":
        return config
    return replace(config, tuning=replace(config.tuning, speculation="off"))


@dataclass
class StopsAt:
    """Loads an engine that signals its launcher after some steps, and then goes no further."""

    steps: int
    number: int = signal.SIGTERM
    load: object = Engine.load
    launcher: int = os.getpid()

    def __call__(self, config):
        engine = self.load(with_fixed_steps(config))
        submit = engine.executor.submit

        def counted(step):
            if engine.stats.steps > self.steps:
                time.sleep(0.1)  # for the last tokens to reach the front end
                os.kill(self.launcher, self.number)
                time.sleep(1000)
            return submit(step)

        engine.executor.submit = counted
        return engine


@dataclass
class KilledAt:
    """Loads an engine that kills its whole worker, which saves nothing on its way out."""

    steps: int

    def __call__(self, config):
        engine = Engine.load(with_fixed_steps(config))
        submit = engine.executor.submit

        def counted(step):
            time.sleep(0.002)  # so that checkpoints come between the steps
            if engine.stats.steps > self.steps:
                os.kill(os.getppid(), signal.SIGKILL)
            return submit(step)

        engine.executor.submit = counted
        return engine
