"""What is decided on Slurm and Ray, with neither running. tests/clusters has the real ones."""

import signal
import subprocess

import pytest

from engine import machine
from pipeline import slurm
from pipeline.base.errors import JobError, Stopped
from pipeline.config.schema import Config
from pipeline.launch import devices
from pipeline.launch.cluster import allocation
from pipeline.launch.cluster.group_card import Contact, GroupCard
from pipeline.launch.cluster.node_group import NodeGroup
from pipeline.launch.cluster.placement import Offer, place

USR1, TERM = signal.SIGUSR1, signal.SIGTERM
RUNNING = {"JobState": "RUNNING", "Restarts": "0", "PreemptTime": "None"}


@pytest.mark.parametrize(
    ("status", "received", "job", "reason"),
    [
        (75, {USR1}, {}, "the time limit"),
        (75, {TERM}, {"JobState": "COMPLETING", "Reason": "TimeLimit"}, "the time limit"),
        (75, set(), {"PreemptTime": "2030-01-01T00:00:00"}, "preemption"),
        (137, set(), {}, "the loss of a node"),
        (75, {TERM}, {"PreemptTime": "2030-01-01T00:00:00", "Restarts": "1"}, None),
        (75, {TERM}, {"JobState": "COMPLETING"}, None),
        (75, {USR1, TERM}, {"JobState": "COMPLETING"}, None),
        (137, {TERM}, {}, None),
        (75, set(), {}, None),
        (1, {USR1}, {}, None),
    ],
)
def test_when_a_job_queues_itself_again(status, received, job, reason):
    assert slurm.reason_to_go_on(status, received, RUNNING | job, status != 1) == reason


def test_a_worker_that_was_killed_for_memory_does_not_end_the_chain():
    assert slurm.reason_to_go_on(1, {USR1}, RUNNING, True) == "the time limit"
    assert slurm.reason_to_go_on(1, set(), RUNNING, True) is None


def test_it_gives_up_after_runs_that_save_nothing(monkeypatch, tmp_path):
    class Warned:
        received = {USR1}

        def run(self, _):
            return 75

    queued = []
    monkeypatch.setattr("os.environ", {"SLURM_JOB_ID": "5"})
    monkeypatch.setattr(slurm, "Tasks", Warned)
    monkeypatch.setattr(slurm, "_describe_job", lambda: RUNNING)
    monkeypatch.setattr(slurm, "_queue_again", lambda *_: queued.append(1))
    for outcome in (Stopped, Stopped, JobError):
        with pytest.raises(outcome):
            slurm.run_batch("script", ["model=m", f"output={tmp_path}"])
    assert len(queued) == 2


FOUR_TASKS = {
    "SLURM_JOB_NUM_NODES": "2",
    "SLURM_TASKS_PER_NODE": "4(x2)",
    "SLURM_CPUS_PER_TASK": "3",
    "SLURM_MEM_PER_GPU": "100",
}
PER_TASK = {"SLURM_GPUS_PER_TASK": "1"}


@pytest.mark.parametrize(
    ("variables", "asked", "held", "option"),
    [
        (PER_TASK, {"TresPerTask": "gres:gpu:1"}, "gpu:8", "--gpus=8"),
        (PER_TASK, {"TresPerTask": "gres:gpu"}, "gpu:a100:4,gpu:v100:3", "--gpus=7"),
        ({"SLURM_TRES_PER_TASK": "x"}, {"TresPerTask": "cpu=3,gres/gpu=1"}, "gpu:8", "--gpus=8"),
        ({"SLURM_GPUS_PER_SOCKET": "2"}, {"TresPerSocket": "gres:gpu:2"}, "gpu:8", "--gpus=8"),
        ({"SLURM_GPUS_PER_NODE": "1"}, {"TresPerNode": "gres:gpu:1"}, "gpu:8", "--gpus=8"),
        ({"SLURM_GPU_BIND": "single:1"}, {"TresPerNode": "gres:gpu:4"}, "gpu:8", None),
        ({"SLURM_NTASKS_PER_GPU": "1"}, {"TresPerJob": "gres/gpu:8"}, "gpu:8", None),
        ({}, {"TresPerNode": "gres:gpumem:10"}, "(null)", None),
    ],
)
def test_a_launch_gets_its_whole_node(monkeypatch, variables, asked, held, option):
    monkeypatch.setattr("os.environ", FOUR_TASKS | variables)
    step = allocation.plan_step(asked | {"JOB_GRES": held}, ["python"], wants_gpus=True)
    assert step.command[:3] == ["srun", "--ntasks=2", "--ntasks-per-node=1"]
    assert next((word for word in step.command if "gpu" in word), None) == option
    assert set(step.environment) == FOUR_TASKS.keys() - {"SLURM_CPUS_PER_TASK"}


@pytest.mark.parametrize(
    ("variables", "job", "message"),
    [
        ({}, {"JOB_GRES": "gpu:8"}, "holds 8 GPUs, but asked for none.*--gpus=8"),
        ({}, {"JOB_GRES": "gpu:8", "TresPerJob": "gres:gpu:2"}, "asked for 2"),
        (PER_TASK, {}, "--gres=gpu:N in place of --gpus-per-task"),
    ],
)
def test_gpus_that_no_step_can_reach_are_refused(monkeypatch, variables, job, message):
    monkeypatch.setattr("os.environ", FOUR_TASKS | variables)
    with pytest.raises(JobError, match=message):
        allocation.plan_step(job, ["python"], wants_gpus=True)
    assert allocation.plan_step(job, ["python"], wants_gpus=False).command[-1] == "python"


def test_a_heterogeneous_job_is_refused(monkeypatch):
    monkeypatch.setattr("os.environ", {"SLURM_HET_SIZE": "2"})
    with pytest.raises(JobError, match="heterogeneous"):
        allocation.plan_step({}, ["python"], wants_gpus=True)


@pytest.mark.e2e
def test_a_job_that_is_submitted_anew_keeps_its_tasks_and_so_its_gpus(monkeypatch):
    submitted = []

    def sbatch(command, env):
        submitted.extend(command)
        return subprocess.CompletedProcess(command, 0)

    variables = {"SLURM_JOB_ID": "5", "SLURM_NTASKS": "8", "SLURM_NTASKS_PER_NODE": "4"}
    job = {"Requeue": "0", "NumTasks": "8", "TresPerTask": "gres:gpu:1", "JOB_GRES": "gpu:8"}
    monkeypatch.setattr("os.environ", FOUR_TASKS | PER_TASK | variables)
    monkeypatch.setattr(subprocess, "run", sbatch)
    allocation.forget_stale_variables(job)
    allocation.plan_step(job, ["python"], wants_gpus=True)
    slurm._queue_again(job, "script", [])
    assert {"--nodes=2", "--ntasks=8", "--ntasks-per-node=4", "--gpus-per-task=1"} <= {*submitted}


def test_idle_nodes_and_gpus_are_named(monkeypatch, caplog):
    monkeypatch.setattr("os.environ", {})
    NodeGroup.find(Config())
    place(Config(tp=4), [Offer("node", 16, 8)])
    assert not caplog.text
    monkeypatch.setattr("os.environ", {"SLURM_JOB_NUM_NODES": "3"})
    NodeGroup.find(Config())
    place(Config(tp=4), [Offer("node", 16, 6)] * 2)
    assert "one of the Slurm job's 3 nodes" in caplog.text
    assert "4 of the cluster's 12 GPUs stay idle" in caplog.text


@pytest.mark.parametrize(
    ("files", "variables", "cores", "memory"),
    [
        ({}, {}, 16, None),
        ({}, {"SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "300"}, 1, 300 << 20),
        ({}, {"SLURM_CPUS_ON_NODE": "3", "SLURM_MEM_PER_CPU": "100"}, 3, 300 << 20),
        (
            {"a/cpu.max": "250000 100000", "a/b/memory.max": "max", "a/memory.max": "999"},
            {},
            3,
            999,
        ),
        ({"cpu/x/cpu.cfs_quota_us": "200", "cpu/x/cpu.cfs_period_us": "100"}, {}, 2, None),
        ({"memory/memory.limit_in_bytes": "777", "cpu.max": "max 100000"}, {}, 16, 777),
    ],
)
def test_threads_and_memory_follow_the_allocation(
    monkeypatch, tmp_path, files, variables, cores, memory
):
    for name, text in (files | {"groups": "2:cpu:/x\n1:memory:/\n0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "groups")
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)))
    ((device,),) = devices.assign_devices(Config(device="cpu"))
    assert device.environment()["OMP_NUM_THREADS"] == str(cores)
    assert len(device.cores) == (16 if cores == 16 else 0)
    assert machine.usable_memory() == (memory or machine.psutil.virtual_memory().total)


def test_tasks_form_node_groups_only_for_a_replica_larger_than_a_node(monkeypatch):
    def node_groups(tasks, **keys):
        for task in range(tasks):
            step = {"SLURM_STEP_NUM_TASKS": str(tasks), "SLURM_PROCID": str(task)}
            monkeypatch.setattr("os.environ", step | {devices.VISIBLE: "4,5,6,7"})
            yield NodeGroup.find(Config(output="out", **keys))

    monkeypatch.setattr(devices, "count_gpus", lambda: 4)
    assert list(node_groups(2, tp=4)) == [None, None]
    found = list(node_groups(4, tp=2, pp=3))
    assert [(t.place, t.devices[0].gpu) for t in found] == [(0, "4,5,6,7"), (1, "4,5")] * 2
    assert found[0].card == found[1].card != found[2].card
    with pytest.raises(JobError, match="spans 2 nodes of 4 devices each"):
        list(node_groups(3, tp=8))


@pytest.mark.parametrize(
    ("output", "name"), [("out", "out/_run/team-7"), ("s3://runs/out", "arriero-team-7")]
)
def test_only_its_user_can_read_how_to_reach_a_leader(output, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    card = GroupCard.of(Config(output=output).output_folder(), "7")
    leader = Contact("n1", "host", 1234, "key")
    card.write(leader)
    assert card.wait(0) == leader
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o600
    card.remove()
    with pytest.raises(JobError, match=f"{name} did not appear"):
        card.wait(0)


@pytest.mark.parametrize(
    ("gpus", "keys", "bundles", "ranks"),
    [
        ([8, 8], {}, 16, 1),
        ([8, 8], {"tp": 2, "pp": 2}, 4, 4),
        ([6, 6], {"tp": 2, "pp": 2}, 6, 2),
        ([6, 6], {"tp": 4}, 2, 4),
        ([6, 6], {"tp": 4, "dp": 3}, 6, 2),
        ([4, 4], {"tp": 8}, 2, 4),
        ([1, 0, 1], {"pp": 2}, 2, 1),
        ([0, 0], {"dp": 3}, 3, 1),
    ],
)
def test_a_tensor_group_stays_on_one_node_where_it_fits(gpus, keys, bundles, ranks):
    placement = place(Config(**keys), [Offer("node", 16, count) for count in gpus])
    assert (placement.bundles, placement.ranks) == (bundles, ranks)
    assert placement.kind == ("cuda" if any(gpus) else "cpu")
    assert 0 < placement.cores * bundles * ranks <= 16 * len(gpus)
