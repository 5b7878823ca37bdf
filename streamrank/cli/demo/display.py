"""Refreshes the demo's screen, or prints log lines if there is no terminal."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.text import Text

from streamrank.cli.demo.screen import DemoScreen
from streamrank.cli.demo.stream import DRIFTING_BOARD, DemoRunner
from streamrank.cli.tables import open_console
from streamrank.common.errors import StreamrankError

_FRAME_SECONDS = 0.15
_NEXT_STEPS = """
Rank your own results:   streamrank fit results.jsonl
Rank a Kafka topic:      streamrank run -b HOST:PORT -t TOPIC"""


@contextmanager
def show_demo(demo: DemoRunner) -> Iterator[None]:
    """Refresh the screen from a background thread during the block, then print the result."""
    console, stop_event = open_console(), threading.Event()
    screen = DemoScreen(demo.simulation, demo.seconds)
    live = Live(screen.render_live(), console=console, auto_refresh=False, transient=True)

    def record_sample() -> bool:
        view = demo.status.view()
        if snapshot := view.snapshots.get("default"):
            screen.record_sample(demo.elapsed_seconds, view.ingest_stats.events, snapshot)
        return bool(snapshot)

    def refresh_screen() -> None:
        logged_second = 0
        while not stop_event.wait(_FRAME_SECONDS):
            if demo.elapsed_seconds:
                record_sample()
            if console.is_interactive:
                live.update(screen.render_live(), refresh=True)
            elif screen.samples and (second := int(screen.samples[-1].seconds)) > logged_second:
                logged_second = second
                console.print(screen.format_log_line())

    thread = threading.Thread(target=refresh_screen, name="screen", daemon=True)
    console.print(screen.render_heading())
    if demo.web_server:
        console.print("Live page:", Text(f"{demo.web_server.url}/#board={DRIFTING_BOARD}", "cyan"))
    if console.is_interactive:
        live.start(refresh=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        live.stop()
    if rejections := demo.status.view().ingest_stats.rejected:
        raise StreamrankError(f"these options reject the demo's events ({', '.join(rejections)})")
    if record_sample():
        console.print(screen.render_result())
        console.print(_NEXT_STEPS, style="dim")
