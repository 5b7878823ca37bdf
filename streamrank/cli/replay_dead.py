"""`streamrank replay-dead`: sends dead letters back to their input."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from streamrank.cli.flags import add_settings
from streamrank.cli.terminal import escape_controls
from streamrank.common.errors import OptionError, StreamrankError
from streamrank.common.text import format_count
from streamrank.config.service_options import ServiceOptions
from streamrank.config.settings import Settings

if TYPE_CHECKING:
    from streamrank.formats.dead_letter_parsing import DeadLetter

_MAX_LISTED_LETTERS = 20  # of each outcome
_MAX_MESSAGE_CHARACTERS = 120


@dataclass(frozen=True)
class _Selection:
    """A dead letter must meet every condition, and any one value of each."""

    reasons: Sequence[str]
    message: str | None
    topics: Sequence[str]
    since: float | None  # epoch seconds
    until: float | None
    offsets: Sequence[tuple[int, range]]  # partition, and offsets in the input

    def matches_letter(self, letter: "DeadLetter") -> bool:
        seconds = (letter.record.timestamp_ms or 0) / 1000
        offset_matches = [p == letter.partition and letter.offset in r for p, r in self.offsets]
        return (
            (not self.reasons or letter.reason in self.reasons)
            and (self.message or "") in letter.error_message
            and (not self.topics or letter.topic in self.topics)
            and (self.since is None or seconds >= self.since)
            and (self.until is None or seconds < self.until)
            and (not self.offsets or any(offset_matches))
        )


def _parse_time(_context: object, _flag: object, text: str | None) -> float | None:
    try:
        return ServiceOptions.from_values(start_at=text).start_at
    except OptionError:
        raise click.BadParameter("expected a time such as 2024-01-31T12:00:00Z") from None


def _parse_offsets(_context: object, _flag: object, texts: list[str]) -> list[tuple[int, range]]:
    ranges = []
    for text in texts:
        match = re.fullmatch(r"([0-9]{1,19}):([0-9]{1,19})(?:-([0-9]{1,19}))?", text)
        offsets = range(int(match[2]), int(match[3] or match[2]) + 1) if match else range(0)
        if not match or not offsets:
            raise click.BadParameter("expected PARTITION:OFFSET or PARTITION:FIRST-LAST")
        ranges.append((int(match[1]), offsets))
    return ranges


@click.command("replay-dead")
@click.option("--reason", "reasons", multiple=True, metavar="NAME", help="Select by reason.")
@click.option("--message", metavar="TEXT", help="Select by a substring of the error message.")
@click.option("--from-topic", "topics", multiple=True, metavar="NAME", help="Select by input.")
@click.option("--since", callback=_parse_time, metavar="TIME", help="Earliest record timestamp.")
@click.option("--until", callback=_parse_time, metavar="TIME", help="Select only earlier records.")
@click.option(
    "--offset",
    "offsets",
    multiple=True,
    callback=_parse_offsets,
    metavar="PARTITION:FIRST[-LAST]",
    help="Select by position in the input.",
)
@click.option("--dry-run", is_flag=True, help="Show what would be sent, and send nothing.")
@add_settings("bootstrap_servers", "topic", "dead_topic", "snapshots_topic", "state_topic", "kafka")
def replay_dead(settings: Settings, dry_run: bool, **conditions: Any) -> None:
    """Send dead letters back to their input, once the cause is fixed.

    Each keeps its partition, key, headers and timestamp, and is never sent twice. Without a
    condition, all are selected. The exit status is 1 if a selected one cannot be sent.
    """
    from streamrank.kafka.client import Connection
    from streamrank.kafka.dead_letter_replay import ReplayOutcome, replay_dead_letters
    from streamrank.service.kafka_stream import get_topic_names

    connection = Connection(settings.get_required("bootstrap_servers"), settings.service.kafka)
    topics, is_selected = get_topic_names(settings), _Selection(**conditions).matches_letter
    dead_topic = topics["dead"]
    labels = {ReplayOutcome.TRUNCATED: "truncated", ReplayOutcome.OTHER_TOPIC: "not an input"}
    labels |= {ReplayOutcome.SENT: "would send"} if dry_run else {}
    counts: Counter[ReplayOutcome] = Counter()
    sent_counts: Counter[str] = Counter()  # by reason
    results = replay_dead_letters(
        connection, dead_topic, topics["state"], settings.input_topics, is_selected, dry_run
    )
    try:
        for letter, outcome in results:
            counts[outcome] += 1
            if outcome is ReplayOutcome.SENT:
                sent_counts[letter.reason or "unknown"] += 1
            if outcome in labels and counts[outcome] <= _MAX_LISTED_LETTERS:
                click.echo(f"{labels[outcome]}: {_describe_letter(letter)}")
    finally:
        if counts:
            click.echo(_format_summary(sent_counts, counts[ReplayOutcome.ALREADY_SENT], dry_run))
    if earlier_count := counts[ReplayOutcome.EARLIER_GENERATION]:
        click.echo(
            f"Skipped {format_count(earlier_count, 'dead letter')} of an earlier generation: "
            "the current one reads the input again."
        )
    if not counts:
        click.echo(f"No dead letter of {dead_topic} is selected.")
    causes = {
        ReplayOutcome.TRUNCATED: "truncated, so the original must be produced again",
        ReplayOutcome.OTHER_TOPIC: "the topic is not an input; pass the service's --config",
    }
    if problems := [
        f"{format_count(counts[outcome], 'dead letter')} cannot be replayed: {cause}"
        for outcome, cause in causes.items()
        if counts[outcome]
    ]:
        raise StreamrankError("\n".join(problems))


def _describe_letter(letter: "DeadLetter") -> str:
    position = f"{letter.topic} {letter.partition}:{letter.offset}"
    message = letter.error_message[:_MAX_MESSAGE_CHARACTERS]
    return escape_controls(f"{position} ({letter.reason or 'unknown'}) {message}")


def _format_summary(sent_counts: Counter[str], repeated_count: int, dry_run: bool) -> str:
    text = (
        f"{'Would send' if dry_run else 'Sent'} {format_count(sent_counts.total(), 'dead letter')}"
    )
    if sent_counts:
        text += f" ({', '.join(f'{name}: {n:,}' for name, n in sent_counts.most_common())})"
    if repeated_count:
        text += f"; {repeated_count:,} had been sent before"
    return escape_controls(f"{text}.")
