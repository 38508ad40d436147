"""What a run costs in a bucket: `python -m benchmarks.buckets speed|requests|crowd`.

`speed` and `requests` start a MinIO on loopback, which `make test-buckets` installs.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import workloads
from benchmarks.crowd import Crowd
from pipeline.base.locations import location
from pipeline.store.cards import OwnCard
from pipeline.store.contents import Contents
from pipeline.store.leases import Leases
from pipeline.store.opening import open_storage
from pipeline.store.parts import part_name
from pipeline.store.peers import Peers
from tests.support.s3 import S3Proxy, s3_server

ADDED_SECONDS = 0.05


@contextlib.contextmanager
def bucket_and_folder() -> Iterator[tuple[S3Proxy, Path]]:
    with s3_server() as port, S3Proxy(port) as s3, tempfile.TemporaryDirectory() as folder:
        os.environ.update(s3.environment)
        yield s3, Path(folder)


def start(module: str, keys: list[str], output: object) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", module, *keys, "device=cpu", f"output={output}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def write_prompts(path: Path, prompts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


class Seconds(NamedTuple):
    whole: float  # of the command
    generating: float  # from the first row to the last part


def timed_run(keys: list[str], output: str, cores: list[int]) -> Seconds:
    os.sched_setaffinity(0, cores)  # of this thread, and so of the job
    began = time.monotonic()
    assert start("pipeline.run", keys, output).wait() == 0
    whole = time.monotonic() - began
    summary = Contents.at(output).launches.latest()
    assert summary
    return Seconds(whole, summary["generate_seconds"])


def speed(args: argparse.Namespace) -> None:
    """The same job on a disk, and in a bucket whose every request takes 50 ms more.

    The two run at once, each on half of the cores, so that the machine's drift hits both alike.
    """
    questions = [row["question"] for row in workloads.read_gsm8k(args.gsm8k, "test")]
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    halves = [cores[:half], cores[half : 2 * half]]
    with bucket_and_folder() as (s3, folder):
        s3.latency = ADDED_SECONDS
        data = write_prompts(folder / "rows.jsonl", questions[: args.rows])
        keys = [f"model={args.model}", f"data={data}", f"sampling.max_tokens={args.max_tokens}"]
        assert start("pipeline.run", [*keys, "limit=8"], folder / "warm").wait() == 0
        for repeat in range(args.repeats):
            places = [f"{folder}/{repeat}", f"{s3.url}/{repeat}"]
            with ThreadPoolExecutor(2) as threads:
                disk, bucket = threads.map(functools.partial(timed_run, keys), places, halves)
            halves.reverse()
            tables = [list(Contents.at(place).records()) for place in places]
            assert tables[0] == tables[1]
            for span, on_disk, in_bucket in zip(Seconds._fields, disk, bucket, strict=True):
                times = f"{on_disk:.1f} s on a disk, {in_bucket:.1f} s in a bucket"
                print(f"{span}: {times}, {on_disk / in_bucket:.1%}", flush=True)


def requests(args: argparse.Namespace) -> None:
    """Of one launch with an engine that takes no time, as the server sees them."""
    with bucket_and_folder() as (s3, folder):
        keys = [f"model={args.model}", "sampling.max_tokens=4", "checkpoint.unit_rows=10"]
        counts = {}
        for parts in (100, 200):
            data = write_prompts(folder / "rows.jsonl", ["Hello."] * 10 * parts)
            s3.requests.clear()
            assert (
                start("benchmarks.instant", [*keys, f"data={data}"], f"{s3.url}/{parts}").wait()
                == 0
            )
            counts[parts] = s3.counts
            print(f"A job of {parts} parts: {s3.counts.total()} requests, {dict(s3.counts)}")
        each = {kind: count / 100 for kind, count in (counts[200] - counts[100]).items()}
        print(f"A part: {sum(each.values()):.1f} requests, {each}")
        s3.requests.clear()
        Contents.at(f"{s3.url}/200")
        print(f"Opening the finished run: {s3.counts.total()} requests")
        idle = idle_minute(s3, [*keys, f"data={data}"], f"{s3.url}/200")
        print(f"An idle minute: {idle.total()} requests, {dict(idle)}")


def idle_minute(s3: S3Proxy, keys: list[str], output: str) -> Counter[str]:
    """Of a launch that waits for a peer, which this process plays, to finish the only shard."""
    storage = open_storage(location(output, "output"))
    storage.remove(part_name(0))
    home = Contents.at(output).home
    card = OwnCard(storage, home, 60)
    card.beat(True, [{}])
    assert Leases(storage, home, card, Peers(storage, card)).take(0)
    s3.requests.clear()
    launch = start("benchmarks.instant", keys, output)

    def beat_for(seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(0.1)
            card.beat_if_due()

    while launch.poll() is None and not any("claims/0.0" in request.key for request in s3.requests):
        beat_for(1)
    beat_for(20)  # for it to load
    s3.requests.clear()
    beat_for(60)
    own = [request for request in s3.requests if card.owner not in request.key]
    card.leave()
    assert launch.wait() == 0
    return Counter(request.kind for request in own)


def crowd(args: argparse.Namespace) -> None:
    """Simulates many launches, with the real lease and store code on a virtual clock."""
    print(json.dumps(Crowd(args.launches, args.workers, args.rows).run(), indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    parsers = {}
    for command in (speed, requests, crowd):
        parsers[command] = commands.add_parser(command.__name__, help=command.__doc__)
        parsers[command].set_defaults(command=command)
    for command in (speed, requests):
        parsers[command].add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parsers[speed].add_argument("--gsm8k", type=Path, help="a folder of test*.jsonl")
    parsers[speed].add_argument("--rows", type=int, default=400)
    parsers[speed].add_argument("--max-tokens", type=int, default=64)
    parsers[speed].add_argument("--repeats", type=int, default=2)
    parsers[crowd].add_argument("--launches", type=int, default=1000)
    parsers[crowd].add_argument("--workers", type=int, default=1, help="of each launch")
    parsers[crowd].add_argument("--rows", type=int, default=10**8)
    args = parser.parse_args()
    args.command(args)


if __name__ == "__main__":
    main()
