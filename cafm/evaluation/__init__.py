"""Scores for models and for stored samples."""

from cafm.evaluation.evaluation import Evaluation
from cafm.evaluation.scores import Scores, require_comparable, table

__all__ = ["Evaluation", "Scores", "require_comparable", "table"]
