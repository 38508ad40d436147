"""Engines whose jobs are stopped or killed by a signal."""

import multiprocessing
import os
import signal
import time
from dataclasses import dataclass, replace

from engine import Engine, EngineClient
from tests.support.processes import wait_until


class CountingClient(EngineClient):
    """Lets the engine's process see how many steps the front end has dealt with."""

    steps_done = None

    def __init__(self):
        CountingClient.steps_done = multiprocessing.RawValue("q")  # shared by the fork
        self._steps_given = 0
        super().__init__()

    def outputs(self):
        self.steps_done.value = self._steps_given
        steps = super().outputs()
        self._steps_given += len(steps)
        return steps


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
        submit, step_tokens = engine.executor.submit, engine.step_tokens
        steps_sent = 0

        def sent(more=()):
            nonlocal steps_sent
            tokens = step_tokens(more)
            steps_sent += 1
            return tokens

        def counted(step):
            if engine.stats.steps > self.steps:
                time.sleep(0.1)  # for the last tokens to reach the front end
                if CountingClient.steps_done is not None:
                    wait_until(lambda: CountingClient.steps_done.value >= steps_sent)
                os.kill(self.launcher, self.number)
                time.sleep(1000)
            return submit(step)

        engine.step_tokens = sent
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
