"""A launcher's background threads, for a simulation that decides when they run."""

from pipeline.launch.background import Background


class SimulatedBackground(Background):
    def __init__(self, name, wake):
        super().__init__(name, wake)
        vars(wake.__self__).setdefault("backgrounds", []).append(self)

    @staticmethod
    def catch_up(pool, lags):
        """Does the queued work of a pool's launch, but for the threads that lag."""
        for background in pool.backgrounds:
            if not lags():
                background._run_queued()

    def start(self, work):
        future = super().start(work)
        self._run_queued()
        return future

    def _serve(self):
        pass

    def _run_queued(self):
        while not self._queue.empty() and (task := self._queue.get()):
            self._run(*task)
