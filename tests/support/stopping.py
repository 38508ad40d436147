"""Engines whose jobs are stopped or killed by a signal."""

import os
import signal
import time
from dataclasses import dataclass

from engine import Engine


@dataclass
class StopsAt:
    """Loads an engine that signals its launcher after some steps, and then goes no further."""

    steps: int
    number: int = signal.SIGTERM
    load: object = Engine.load
    launcher: int = os.getpid()

    def __call__(self, config):
        engine = self.load(config)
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
        engine = Engine.load(config)
        submit = engine.executor.submit

        def counted(step):
            time.sleep(0.002)  # so that checkpoints come between the steps
            if engine.stats.steps > self.steps:
                os.kill(os.getppid(), signal.SIGKILL)
            return submit(step)

        engine.executor.submit = counted
        return engine
