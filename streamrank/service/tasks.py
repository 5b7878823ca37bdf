"""Builds the task, and the deserializer of each input topic, from the settings."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from streamrank.boards import LocalBoardSet
from streamrank.boards.hidden_marks import HiddenMarks, apply_marks
from streamrank.config.settings import Settings
from streamrank.formats.deserializer import Deserializer
from streamrank.formats.mapped_events import create_deserializer
from streamrank.pipeline.task import LocalTask
from streamrank.schema_registry import create_parser
from streamrank.state import State

log = logging.getLogger(__name__)


def create_deserializers(settings: Settings) -> Mapping[str, Deserializer]:
    """Return the deserializers by topic. With `--input FILE`, every key gives the file's."""

    def create_topic_deserializer(topic: str) -> Deserializer:
        inputs = settings.get_inputs(topic)
        parser = create_parser(settings, inputs[0].format)
        return create_deserializer(inputs, settings.task.max_nesting, parser)

    if settings.input_topics:
        return {topic: create_topic_deserializer(topic) for topic in settings.input_topics}
    deserializer = create_topic_deserializer("")
    return defaultdict(lambda: deserializer)


def _create_join_predicate(settings: Settings) -> Callable[[str], bool] | None:
    def is_join_topic(topic: str) -> bool:
        return any(options.kind != "comparison" for options in settings.get_inputs(topic))

    return is_join_topic if settings.has_join else None


def create_boards(settings: Settings, marks: HiddenMarks) -> LocalBoardSet:
    """Return boards that hold only the hidden `marks`."""
    boards = LocalBoardSet(settings.model, settings.boards, settings.store)
    apply_marks(boards, marks, time.time())
    return boards


def create_task(settings: Settings, weights: bool, boards: LocalBoardSet) -> LocalTask:
    deserializers, is_join_topic = create_deserializers(settings), _create_join_predicate(settings)
    return LocalTask(
        boards, settings.task, weights, deserializers=deserializers, is_join_topic=is_join_topic
    )


def build_local_task(
    settings: Settings, weights: bool, state: State | None, marks: HiddenMarks
) -> LocalTask:
    """Resume from `state`, or else start with the hidden `marks` of the previous generation."""
    if state is None:
        return create_task(settings, weights, create_boards(settings, marks))
    options = settings.model, settings.boards, settings.store, settings.task
    deserializers, is_join_topic = create_deserializers(settings), _create_join_predicate(settings)
    task = LocalTask.from_state(
        state, *options, weights, deserializers=deserializers, is_join_topic=is_join_topic
    )
    log.info("resuming from the counts of version %d", task.version)
    return task
