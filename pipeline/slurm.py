"""The body of jobs/*.sbatch: runs a launch on each node, and queues the job again if time ran out.

`python -m pipeline.slurm SCRIPT KEY=VALUE…`
"""

import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from typing import NamedTuple

from pipeline.base.errors import JobError, Stopped
from pipeline.base.locations import BucketUrl, Location
from pipeline.cli.arguments import parse_arguments
from pipeline.cli.exits import STOPPED, exit_status
from pipeline.launch.cluster.allocation import Step, forget_stale_variables, plan_step

log = logging.getLogger("pipeline.slurm")

MOST_IDLE_RUNS = 3
BUCKET_SECONDS = 60  # half of what the scripts leave between their signal and the time limit
CHAIN = "ARRIERO_FIRST_JOB"  # lets a job that is submitted anew know its forerunners
# Where a job's own request can be read back: in the environment, or from scontrol.
REQUEST = {
    "SLURM_JOB_NAME": "--job-name",
    "SLURM_JOB_NUM_NODES": "--nodes",
    "SLURM_NTASKS": "--ntasks",
    "SLURM_NTASKS_PER_NODE": "--ntasks-per-node",
    "SLURM_JOB_PARTITION": "--partition",
    "SLURM_JOB_ACCOUNT": "--account",
    "SLURM_JOB_QOS": "--qos",
    "SLURM_JOB_RESERVATION": "--reservation",
    "SLURM_CPUS_PER_TASK": "--cpus-per-task",
    "SLURM_CPUS_PER_GPU": "--cpus-per-gpu",
    "SLURM_MEM_PER_NODE": "--mem",
    "SLURM_MEM_PER_CPU": "--mem-per-cpu",
    "SLURM_MEM_PER_GPU": "--mem-per-gpu",
    "SLURM_GPUS": "--gpus",
    "SLURM_GPUS_PER_TASK": "--gpus-per-task",
    "SLURM_ARRAY_TASK_ID": "--array",
    "TimeLimit": "--time",
    "TresPerNode": "--gres",
    "Features": "--constraint",
    "ExcNodeList": "--exclude",
    "StdOut": "--output",
}
UNSET = ("", "(null)", "N/A")


class Progress(NamedTuple):
    complete: bool
    rows: int
    tokens: int


class Tasks:
    """One launch on each node. They hear of each signal that reaches this process."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self._srun: subprocess.Popen[bytes] | None = None
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, self._pass_on)

    def run(self, step: Step) -> int:
        if self.received:
            return STOPPED
        self._srun = subprocess.Popen(step.command, env=step.environment)
        status = self._srun.wait()
        return status if status >= 0 else 128 - status

    def _pass_on(self, number: int, _: object) -> None:
        self.received.add(number)
        if self._srun:
            self._srun.send_signal(signal.SIGUSR1)  # it forwards this; TERM would kill its tasks


def run_batch(script: str, arguments: list[str]) -> None:
    if "SLURM_JOB_ID" not in os.environ:
        raise JobError("Submit this with sbatch.")
    tasks = Tasks()
    from pipeline.config import overrides  # slow, so not before a signal is safe

    args = parse_arguments(arguments)
    jobs = overrides.sweep(args.overrides) if args.multirun else [args.overrides]
    configs = [overrides.parse(job, args.config_dir) for job in jobs]
    outputs = [config.output_folder() for config in configs]
    before = _progress(outputs)
    job = _describe_job()
    forget_stale_variables(job)
    program = [sys.executable, "-Pm", "pipeline.run", *arguments]
    wants_gpus = any(config.device != "cpu" for config in configs)
    status = tasks.run(plan_step(job, program, wants_gpus))
    received = tasks.received
    after = _progress_in_time(outputs) if status else before
    # A node can die, and the others still finish the run.
    if status == 0 or (after and after.complete > before.complete):
        return
    job = _describe_job()
    reason = reason_to_go_on(status, received, job, saved=after != before)
    if not reason:
        if status == STOPPED or signal.SIGTERM in received:
            raise Stopped("Slurm")
        raise JobError(f"The launch failed with status {status}; the lines above say why.")
    if after and _count_idle_runs(outputs[0], idle=after == before) >= MOST_IDLE_RUNS:
        raise JobError(
            f"{MOST_IDLE_RUNS} runs in a row saved nothing, so the job is not queued again. "
            "Raise --time, or see the lines above."
        )
    _queue_again(job, script, arguments)
    raise Stopped(reason)


def reason_to_go_on(
    status: int, received: set[int], job: dict[str, str], saved: bool
) -> str | None:
    """None after a cancel or a failure, or if Slurm has already requeued the job."""
    # srun also returns 1 if any worker was ever killed for memory, whatever its launch returns.
    failed = status == 2 or (status == 1 and not saved)
    if failed or job.get("Restarts") != os.environ.get("SLURM_RESTART_COUNT", "0"):
        return None
    if job.get("PreemptTime", "None") != "None":
        return "preemption"
    running = job.get("JobState") == "RUNNING"
    if job.get("Reason") == "TimeLimit" or (running and signal.SIGUSR1 in received):
        return "the time limit"
    if running and status > 128 and not received:
        return "the loss of a node"
    return None


def _progress(outputs: list[Location]) -> Progress:
    from pipeline.store.contents import Contents, NoRun

    runs = []
    for output in outputs:
        with contextlib.suppress(NoRun):
            runs.append(Contents.at(output))
    complete = sum(run.succeeded for run in runs) == len(outputs)
    return Progress(complete, sum(r.rows_done for r in runs), sum(r.saved_tokens() for r in runs))


def _progress_in_time(outputs: list[Location]) -> Progress | None:
    """None if a bucket does not answer. To wait out its outage would let the job die unqueued."""
    if not any(isinstance(output, BucketUrl) for output in outputs):
        return _progress(outputs)
    found = []

    def look() -> None:
        with contextlib.suppress(OSError):
            found.append(_progress(outputs))

    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(BUCKET_SECONDS)
    if not found:
        log.warning("Warning: %s cannot be read now, so its progress is unknown.", outputs[0])
    return found[0] if found else None


def _count_idle_runs(output: Location, idle: bool) -> int:
    from pipeline.store.opening import open_storage

    storage = open_storage(output)
    name = f"_run/idle-{os.environ.setdefault(CHAIN, _job_id())}"
    count = int(storage.read(name) or 0) + 1 if idle else 0
    storage.put(name, str(count).encode())
    return count


def _job_id() -> str:
    """An array's last task has the array's own number, by which all tasks would be requeued."""
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    return os.environ["SLURM_JOB_ID"]


def _describe_job() -> dict[str, str]:
    for seconds in (0, 2, 10):  # a busy controller times out
        time.sleep(seconds)
        text = subprocess.run(
            ["scontrol", "show", "job", _job_id(), "--details"], capture_output=True, text=True
        )
        if text.returncode == 0:
            break
    # Reversed, so that the first value of a repeated field counts. A path can hold spaces.
    fields = dict(reversed(re.findall(r"(?:^|\s)([\w/]+)=(\S*)", text.stdout)))
    return fields | dict(re.findall(r"^\s*(StdOut)=(.*)$", text.stdout, re.MULTILINE))


def _queue_again(job: dict[str, str], script: str, arguments: list[str]) -> None:
    log.info("Job %s is incomplete, and is queued again.", _job_id())
    if job["Requeue"] != "0" and subprocess.run(["scontrol", "requeue", _job_id()]).returncode == 0:
        return
    _submit_anew(job, script, arguments)


def _submit_anew(job: dict[str, str], script: str, arguments: list[str]) -> None:
    """With the same request, for a cluster that does not requeue."""
    known = {**job, **os.environ}
    known["TresPerNode"] = re.sub("gres[:/]", "", job.get("TresPerNode", ""))
    request = {option: known.get(name, "") for name, option in REQUEST.items()}
    options = [f"{option}={value}" for option, value in request.items() if value not in UNSET]
    if job["Requeue"] == "0":
        options.append("--no-requeue")
    inherited = re.compile(r"SLURM_(?!CONF)|SLURMD_|CUDA_VISIBLE_DEVICES")
    environment = {name: value for name, value in os.environ.items() if not inherited.match(name)}
    if subprocess.run(["sbatch", *options, script, *arguments], env=environment).returncode:
        raise JobError(
            "The job can be neither requeued nor resubmitted. Submit it again to resume."
        )


if __name__ == "__main__":
    sys.exit(exit_status(lambda: run_batch(sys.argv[1], sys.argv[2:])))
