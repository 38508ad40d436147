"""The part that every peer's script shares: `python -m <script> MODEL WORKLOAD RESULT …`."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]
Generate = Callable[[Rows], int]  # returns the number of tokens generated

WARM_UP = {"prefix": "", "prompt": "Warm up.", "max_tokens": 4, "n": 1, "temperature": 0.0}


def measure(load: Callable[[str], Generate]) -> None:
    model, workload, result = sys.argv[1:4]
    rows = [json.loads(line) for line in Path(workload).read_bytes().splitlines()]
    generate = load(model)
    generate([WARM_UP] * 4)
    start = time.perf_counter()
    tokens = generate(rows)
    Path(result).write_text(json.dumps([tokens, time.perf_counter() - start]))
