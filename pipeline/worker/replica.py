"""A worker's front end. The engine has a process to itself, so that the device never waits for a
tokenizer or for Parquet.

    Feeder: shards -> requests    engine: requests -> tokens    Collector: tokens -> parts

In a job with turns, `Conversations` makes further requests of the collector's answers.
"""

import gc
import logging
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from engine import EngineClient
from pipeline.tasks.converse import Converse
from pipeline.tasks.registry import task_class
from pipeline.worker.channel import Channel
from pipeline.worker.collector import Collector
from pipeline.worker.conversations import Conversations
from pipeline.worker.feeder import Feeder, Questions
from pipeline.worker.messages import (
    Content,
    Drop,
    EndJob,
    Found,
    JobEnded,
    Ready,
    Save,
    Shards,
    Start,
)
from pipeline.worker.output_processor import OutputProcessor
from pipeline.worker.request_queue import RequestQueue
from pipeline.worker.turn_processor import TurnProcessor


def serve(connection: Connection, engine: EngineClient) -> None:
    channel = Channel(connection, engine.heartbeats())
    for package in ("engine", "pipeline"):
        logging.getLogger(package).addHandler(channel)
    channel.guard(lambda: _serve(channel, engine))


def _serve(channel: Channel, engine: EngineClient) -> None:
    start: Start = channel.receive()
    channel.downloading = True
    model = start.job.model.on_this_node(start.job.config)
    channel.downloading = False
    config = replace(start.engine, model=model.folder, adapter=model.adapter_folder)
    if model.draft:
        config = model.draft.added_to(config)
    engine.load(start.load_engine, config)
    if config.rank > 0:
        channel.send(Ready.of(engine.loaded(), config.rank))
        engine.outputs()  # there are none: this waits for the reason that the engine ends
        return
    tokenizer = model.open_tokenizer(start.job.config)  # while the weights load
    gc.freeze()  # or every full collection would walk all that the imports made
    # A thread that wants the GIL back waits this long: by default, as long as a GPU's step.
    sys.setswitchinterval(0.0005)
    while True:
        job = replace(start.job, model=model)
        _run_job(channel, engine, replace(start, job=job), tokenizer)
        channel.send(JobEnded())
        start = channel.receive()


def _run_job(channel: Channel, engine: EngineClient, start: Start, tokenizer: Any) -> None:
    job = start.job
    questions = Questions(channel)
    task = task_class(job.config)(job.config, job.model, job.prompts, tokenizer, questions.read)
    loaded = engine.loaded()

    request_queue = RequestQueue(engine, job.config.sampling.n)
    if isinstance(task, Converse):
        processor = TurnProcessor(start, task, loaded.numerics)
        collector = Collector(channel, engine, loaded, request_queue, processor)
        slots = loaded.limits.max_num_seqs
        conversations = Conversations(
            channel, job, task, request_queue, collector, processor, slots
        )
        next_window = conversations.next_window
        threads = [channel.start(conversations.run)]
    else:
        output_processor = OutputProcessor(start, task, loaded.numerics)
        collector = Collector(channel, engine, loaded, request_queue, output_processor)
        next_window = request_queue.next_window
        threads = []
    feeder = Feeder(channel, questions, job, task, request_queue, collector)

    channel.send(Ready.of(loaded))
    threads.append(channel.start(lambda: feeder.run(next_window)))

    def listen_and_stop() -> None:
        _listen(channel, questions, collector)
        questions.close()
        request_queue.close()
        collector.close()
        for thread in threads:  # first, so that no request of this job follows the reset
            thread.join()
        engine.reset()

    channel.start(listen_and_stop)
    collector.run()


def _listen(channel: Channel, questions: Questions, collector: Collector) -> None:
    while True:
        match channel.receive():
            case EndJob():
                return
            case Save():
                collector.save()
            case Drop(shard):
                collector.drop(shard)
            case Shards() | Found() | Content() as answer:  # for which the feeder waits
                questions.answer(answer)
