"""Options of the Ray cluster and its workers."""

from typing import Self

from pydantic import Field, model_validator

from streamrank.config.model_options import OptionGroup


class ClusterOptions(OptionGroup):
    """Options for sharding the counts across a Ray cluster."""

    ray: str | None = Field(None, description="Ray cluster for sharding: HOST:PORT, auto, local.")
    workers: int = Field(2, ge=1, le=1024, description="Number of Ray workers. Requires --ray.")

    @model_validator(mode="after")
    def _require_ray(self) -> Self:
        if "workers" in self.model_fields_set and not self.ray:
            raise ValueError("workers needs ray: pass --ray local or --ray HOST:PORT")
        return self
