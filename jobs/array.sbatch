#!/usr/bin/env bash
# Tasks of one GPU each, which join one run whenever they are scheduled:
#   sbatch --array=0-15 jobs/array.sbatch model=Qwen/Qwen3-8B data=questions.jsonl
# Two minutes before its time limit, or on preemption, a task saves and queues itself again.
#SBATCH --job-name=arriero
#SBATCH --array=0-3
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

trap '' USR1 # until Python listens
exec python -Pm pipeline.slurm "$0" "$@"
