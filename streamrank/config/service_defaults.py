"""The defaults in which the service differs from `fit` and the library."""

from dataclasses import replace

from streamrank.config.model_options import SERVICE_MAX_SET_MEMBERS, ModelOptions
from streamrank.config.settings import Settings


def apply_service_defaults(settings: Settings) -> Settings:
    """Set `max_set_members` on every board that supports it and has no explicit value."""
    boards = {name: _limit_set_members(options) for name, options in settings.boards.items()}
    return replace(settings, model=_limit_set_members(settings.model), boards=boards)


def _limit_set_members(options: ModelOptions) -> ModelOptions:
    if "max_set_members" in options.model_fields_set or not options.supports_pairwise:
        return options
    return options.model_copy(update={"max_set_members": SERVICE_MAX_SET_MEMBERS})
