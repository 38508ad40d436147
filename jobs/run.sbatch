#!/usr/bin/env bash
# One run on any number of nodes, with the Python that is active at submission:
#   sbatch -N4 --gres=gpu:8 jobs/run.sbatch model=Qwen/Qwen3-8B data=questions.jsonl
# Two minutes before its time limit, or on preemption, it saves and queues itself again.
#SBATCH --job-name=arriero
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

trap '' USR1 # until Python listens
exec python -Pm pipeline.slurm "$0" "$@"
