#!/usr/bin/env bash
# Runs a job on this machine in the background, where it survives a logout:
#   jobs/local.sh model=Qwen/Qwen3-0.6B data=questions.jsonl
set -euo pipefail

mkdir -p outputs
log=$(mktemp outputs/job-XXXXXX)
nohup python -Pm pipeline.run "$@" >"$log" 2>&1 </dev/null &
echo "Logging to $log. 'kill $!' stops the job, and this command resumes it."
