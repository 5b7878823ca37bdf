"""Selects model settings by replaying a log and comparing their predictive log-loss."""

from streamrank.batch.evaluation.replay import evaluate_settings
from streamrank.batch.evaluation.results import CandidateResult, EvaluationReport
from streamrank.batch.evaluation.validation import filter_valid_events

__all__ = ["CandidateResult", "EvaluationReport", "evaluate_settings", "filter_valid_events"]
