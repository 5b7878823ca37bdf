"""Runs `streamrank` so that it signals itself at a chosen stage of its work.

A file `trigger` beside the state directory holds a stage and a signal name, and is removed when the
signal is sent. If a file `unprotected` is there, rounds do not record the input that they cover.
"""

import os
import signal
from contextlib import suppress
from multiprocessing import set_forkserver_preload
from multiprocessing.context import ForkServerProcess
from pathlib import Path

from streamrank.cli import main
from streamrank.files.sources import InputReader
from streamrank.kafka import client_internals
from streamrank.kafka.changelog import copies
from streamrank.kafka.changelog.journal import KafkaJournal
from streamrank.kafka.fetch.source import KafkaSource
from streamrank.kafka.sink import KafkaSink
from streamrank.persistence import checkpoints
from streamrank.pipeline.task import LocalTask
from streamrank.service.background import OutputBuffer
from tests.service.instances import ServiceInstance

# A stage is reached when its function returns, if the condition on its arguments holds.
STAGES = {
    "restoring": (KafkaJournal, KafkaJournal.recover_state, None),
    "replaying": (KafkaSource, KafkaSource.replay_runs, None),
    "fenced": (KafkaSink, KafkaSink.fence_producers, None),
    "counted": (LocalTask, LocalTask.ingest_step, None),
    "solved": (LocalTask, LocalTask.publish_snapshots, None),
    "sending": (KafkaSink, KafkaSink._send_message, None),
    "uncommitted": (client_internals, client_internals.send_offsets, None),
    "committed": (client_internals, client_internals.commit_transaction, None),
    "checkpoint written": (checkpoints, checkpoints.write_state, None),
    "checkpoint moved": (Path, Path.replace, lambda _, target: "previous" in target.name),
    "copying": (KafkaSink, KafkaSink.write, lambda *args: args[3][0][0].startswith(b"copy/")),
}
BACKFILL_STAGES = {"backfilling": (InputReader, InputReader.handle_rejections, None)}


def install_hook(trigger_path, stage, owner, function, condition):
    def call_and_signal(*args, **kwargs):
        result = function(*args, **kwargs)
        with suppress(FileNotFoundError):
            target_stage, _, signal_name = trigger_path.read_text().rpartition(" ")
            if target_stage == stage and (condition is None or condition(*args)):
                trigger_path.unlink()
                os.kill(os.getpid(), signal.Signals[signal_name])
        return result

    setattr(owner, function.__name__, call_and_signal)


def run_with_hooks(arguments, log_path):
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    for stage, hook in (STAGES | BACKFILL_STAGES).items():
        install_hook(log_path.with_name("trigger"), stage, *hook)
    copies._COPY_BYTES_PER_ROUND = 256 << 10  # so that a small copy also spans several rounds
    if log_path.with_name("unprotected").exists():
        OutputBuffer.record_input = lambda *_: None
    main(arguments)


class ForkedProcess(ForkServerProcess):
    """Adds the methods of Popen that the tests use."""

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()
        return self.exitcode

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)


class FaultInjectedInstance(ServiceInstance):
    """Forks from a server with everything preloaded, since start-up would dominate the run time."""

    def _launch_process(self, arguments):
        set_forkserver_preload(["tests.service.preloaded"])
        process = ForkedProcess(target=run_with_hooks, args=(arguments, self.log))
        process.start()
        return process
