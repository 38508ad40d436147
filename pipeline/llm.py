"""A model that stays loaded between calls. Each call is a run, so it gives a run's bits."""

import dataclasses
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any, Self

import pandas as pd

from pipeline.api import Run, config_of, inside_a_program
from pipeline.base.errors import JobError
from pipeline.base.locations import BUCKET_URL
from pipeline.config.schema import DEFAULTS, Config, Sampling, Task, flatten
from pipeline.config.validation import tasks_that_use
from pipeline.launch.launcher import PLACEMENT_KEYS, Session
from pipeline.model.last_opened import MODEL_KEYS
from pipeline.model.purpose import usual_task
from pipeline.sources.in_memory import save_rows
from pipeline.store.disk import ScratchDisk

SAMPLING_KEYS = {field.name for field in dataclasses.fields(Sampling)}
LOADING_KEYS = {*MODEL_KEYS, *PLACEMENT_KEYS, "dtype"}
GROUP_NAMES = {"task.name": "task", "launcher.name": "launcher"}


class LLM:
    """It takes a run's keys, and so does each call, where they hold for that call alone.

    Its own keys, and those of its recipe, go to each call whose task has a use for them.

    A sampling key needs no section: `temperature=0.7`. Rows are a list of strings, chats or dicts,
    a DataFrame, a Dataset or a path. A call stores its rows only under `output` or `output_root`.
    """

    def __init__(self, model: str | Path, *, config_dir: str | None = None, **keys: Any) -> None:
        if "output" in keys:
            raise JobError("Each call is a run of its own, so give output to the call.")
        self._keys: dict[str, Any] = _flat(keys) | {"model": model}
        self._config_dir = config_dir
        self._one_at_a_time = threading.Lock()
        self._session = Session()
        self._finalizer = weakref.finalize(self, self._session.close)
        try:
            self._load()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the workers, which frees their devices."""
        self._finalizer()

    def generate(self, rows: Any, **keys: Any) -> pd.DataFrame:
        return self._call(rows, task="generate", **keys)

    def score(self, rows: Any, **keys: Any) -> pd.DataFrame:
        return self._call(rows, task="score", **keys)

    def choose(self, rows: Any, **keys: Any) -> pd.DataFrame:
        return self._call(rows, task="choose", **keys)

    def embed(self, rows: Any, **keys: Any) -> pd.DataFrame:
        return self._call(rows, task="embed", **keys)

    def classify(self, rows: Any, **keys: Any) -> pd.DataFrame:
        return self._call(rows, task="classify", **keys)

    def _load(self) -> None:
        """By running one short row, so that a model that cannot run says so now."""
        model = str(self._keys["model"])
        name: Any = self._keys.get("task") or usual_task(model, self._keys.get("revision"))
        # A model that pools has no other task, so a key for another is a mistake.
        keys = self._keys if Task(name).pools else _resets_for(name) | self._keys_for(name)
        given = config_of(keys | {"task": name}, self._config_dir)
        task = given.task if given.task.pools else Task("score")
        config = Config(**{key: getattr(given, key) for key in LOADING_KEYS})
        with tempfile.TemporaryDirectory(prefix="arriero-") as scratch:
            data = save_rows([[0, 1]], Path(scratch))
            job = dataclasses.replace(config, data=str(data), output=f"{scratch}/run", task=task)
            self._run(job, ScratchDisk(Path(scratch, "run")))

    def _keys_for(self, task: str) -> dict[str, Any]:
        return {key: value for key, value in self._keys.items() if _uses(task, key)}

    def _call(self, rows: Any, task: str, **keys: Any) -> pd.DataFrame:
        if isinstance(rows, str) and _reads_as_a_prompt(rows):
            raise JobError("A string names a file or a dataset. Put a single prompt in a list.")
        own = _flat(keys)
        keys = self._keys_for(task) | own | {"task": task}
        if "experiment" in self._keys and "experiment" not in own:
            keys = _resets_for(task) | keys
        if "data" in keys:
            raise JobError("A call's rows are its first argument, so remove the key data.")
        keys["data"] = rows
        if keys.get("output") or keys.get("output_root"):
            return self._run(config_of(keys, self._config_dir), None).load()
        with tempfile.TemporaryDirectory(prefix="arriero-") as scratch:
            config = config_of(keys | {"output": f"{scratch}/run"}, self._config_dir)
            return self._run(config, ScratchDisk(Path(scratch, "run"))).load()

    def _run(self, config: Config, storage: ScratchDisk | None) -> Run:
        if not self._finalizer.alive:
            raise JobError("This LLM is closed. Make a new one.")
        with self._one_at_a_time, inside_a_program():
            self._session.run(config, storage)
        return Run(config.output_folder())


def _uses(task: str, key: str) -> bool:
    return task in (tasks_that_use(key) or [task])


def _resets_for(task: str) -> dict[str, Any]:
    """The keys that undo whatever a recipe says of other tasks."""
    unused = {key: default for key, default in DEFAULTS.items() if not _uses(task, key)}
    return unused | {"task.name": task}


def _reads_as_a_prompt(text: str) -> bool:
    return len(text.split()) > 1 and not (BUCKET_URL.match(text) or Path(text[:255]).exists())


def _flat(keys: dict[str, Any]) -> dict[str, Any]:
    """With one spelling for each key, so that a call's keys replace the LLM's one by one."""
    named = {f"sampling.{key}" if key in SAMPLING_KEYS else key: keys[key] for key in keys}
    return {GROUP_NAMES.get(key, key): value for key, value in flatten(named).items()}
