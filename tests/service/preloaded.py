"""Modules and kernels that the fork server loads once for every FaultInjectedInstance."""

import pytest  # noqa: F401  (each child imports its parent's main module again)

import streamrank.cli.run
import streamrank.web  # noqa: F401
import tests.service.fault_injection  # noqa: F401
from streamrank.config.model_options import ModelOptions
from streamrank.warmup import warm_up_fetching, warm_up_join, warm_up_kernels

warm_up_kernels(ModelOptions.from_values())
warm_up_kernels(ModelOptions.from_values(no_choice=True, position_bias=True, max_set_members=1))
warm_up_join()
warm_up_fetching()
