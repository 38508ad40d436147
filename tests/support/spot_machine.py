"""`python -m tests.support.spot_machine KEY=VALUE…` is a slow launch on a machine of its own."""

import secrets
import sys
import time

from engine import Engine, allow_light_transformers


def load_slow_engine(config):
    engine = Engine.load(config)
    submit = engine.executor.submit

    def slowly(step):
        time.sleep(0.04)
        return submit(step)

    engine.executor.submit = slowly
    return engine


if __name__ == "__main__":
    from pipeline.config import overrides
    from pipeline.launch import driver
    from pipeline.launch.launcher import launch
    from pipeline.store import cards
    from tests.support import spot_machine  # by its name, which a worker can import

    allow_light_transformers()
    boot = secrets.token_hex(8)
    cards._boot = lambda: boot
    driver.LEASE_SECONDS = 4
    launch(overrides.parse(sys.argv[1:]), spot_machine.load_slow_engine)
