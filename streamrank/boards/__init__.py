"""Independent rankings (boards) in one store: event ingestion, solving and snapshots."""

from streamrank.boards.board import Board
from streamrank.boards.ingest import IngestResult
from streamrank.boards.local_boards import LocalBoardSet
from streamrank.boards.protocols import BoardSet, RankedBoard, StoreSizes

__all__ = ["Board", "BoardSet", "IngestResult", "LocalBoardSet", "RankedBoard", "StoreSizes"]
