"""The response schemas of the OpenAPI document.

Handlers serialize with orjson and do not instantiate these models. The fields of a board summary
and of an item row come from schemas/snapshot.json.
"""

from importlib.resources import files
from typing import Literal

import orjson
from pydantic import BaseModel, Field

from streamrank.common.order import Order
from streamrank.web.status_history import InstanceState


def read_json_schema(name: str) -> bytes:
    """Return the content of the packaged file schemas/`name`.json."""
    return (files("streamrank") / "schemas" / f"{name}.json").read_bytes()


_DEFINITIONS = orjson.loads(read_json_schema("snapshot"))["$defs"]


class BoardSummaryModel(BaseModel, json_schema_extra=_DEFINITIONS["Summary"]):
    """Every field of a snapshot message except `items`."""


class ItemRowModel(BaseModel, json_schema_extra=_DEFINITIONS["Row"]):
    """One element of a snapshot message's `items`."""


class ErrorResponse(BaseModel):
    error: str
    message: str


class BoardsResponse(BaseModel):
    total: int = Field(description="Number of matching boards.")
    boards: list[BoardSummaryModel]


class TopResponse(BaseModel, json_schema_extra={"allOf": [_DEFINITIONS["Summary"]]}):
    order: Order
    items: list[ItemRowModel]


class VersionedResponse(BaseModel):
    board: str
    version: int
    time: str


class AnchorModel(BaseModel, json_schema_extra=_DEFINITIONS["Summary"]["properties"]["anchor"]):
    """The `anchor` field of a snapshot message."""


class RowsResponse(VersionedResponse):
    anchor: AnchorModel = Field(default_factory=AnchorModel)


class ItemResponse(RowsResponse, json_schema_extra={"allOf": [_DEFINITIONS["Row"]]}):
    """One item's row, with the version of its snapshot."""


class SearchResponse(RowsResponse):
    total: int = Field(description="Number of matching items.")
    equal_count: int = Field(description="Matches that equal `q` but for case and accents.")
    items: list[ItemRowModel]


class ItemSeries(BaseModel):
    """Arrays that align with `times`. All are null where the item was not a leading item."""

    item: str
    ranks: list[int | None]
    scores: list[float | None]
    se: list[float | None] = Field(description="Also null before it was first computed.")


class HistoryResponse(VersionedResponse):
    tracked_ranks: int = Field(description="Number of leading items that a stored point holds.")
    times: list[float] = Field(description="Epoch seconds. The last is that of this snapshot.")
    items: list[ItemSeries]


class SuggestionsResponse(VersionedResponse):
    pairs: list[list[str]]


class SampleResponse(VersionedResponse):
    items: list[str] = Field(description="The selected ids, in descending order of sampled score.")


class ItemProbability(BaseModel):
    item: str | list[str] = Field(description="The side, as in the request.")
    probability: float = Field(description="Conditional on some item being chosen.")
    score: float = Field(description="For a team, the sum of its members' scores.")
    known: bool = Field(description="False for an unknown or hidden item, whose score is 0.")
    click_rate: float = Field(default_factory=float, description="As in an item's row.")


class ProbabilitiesResponse(VersionedResponse):
    comparable: bool = Field(description="Whether the known items are in one component.")
    items: list[ItemProbability]
    no_choice: float = Field(default_factory=float, description="Probability of choosing no item.")


class OutcomeResponse(VersionedResponse):
    win: float
    draw: float = Field(description="0 without tie_model davidson, where a draw is half a win.")
    loss: float
    comparable: bool = Field(description="Whether the known items are in one component.")
    unknown: list[str] = Field(description="The unknown or hidden ids, whose score is 0.")
    no_choice: float = Field(default_factory=float, description="Probability of choosing neither.")


class CompareResponse(VersionedResponse):
    a: str
    b: str
    gap: float = Field(description="The score of `a` minus that of `b`.")
    se: float | None = Field(description="Standard error of the gap. Null until first computed.")
    probability: float | None = Field(description="That the true score of `a` is the higher.")
    cautious: bool = Field(description="True if there is no covariance: `se` is an upper bound.")
    comparable: bool = Field(description="Whether the items are in one component.")


class StatusReading(BaseModel):
    time: float = Field(description="Epoch seconds.")
    throughput: float = Field(description="Valid events per second.")
    rejection_rate: float = Field(description="Invalid events per second.")
    lag: int
    error: float | None = Field(description="Maximum estimated score error over all boards.")
    log_loss: float | None = Field(description="Mean per choice, under the preceding scores.")


class StatusResponse(BaseModel):
    state: InstanceState
    stopping: bool = Field(description="True from the start of a shutdown, in any state.")
    broker_reachable: bool
    memory_paused: bool = Field(description="Whether the memory limit has paused the input.")
    time: float = Field(description="Epoch seconds.")
    last_snapshot_time: float | None = Field(description="Epoch seconds.")
    boards: int
    unpublished_boards: int = Field(description="Boards with counts and no snapshot yet.")
    events: int = Field(description="Valid events since this process started.")
    rejected: int = Field(description="Invalid events since this process started.")
    rejected_by_reason: dict[str, int]
    catching_up: bool = Field(description="Whether the lag exceeds about 4 seconds of reading.")
    lag: int = Field(description="Unread input, in `lag_unit`.")
    lag_unit: Literal["records", "bytes"]
    readings: list[StatusReading]
