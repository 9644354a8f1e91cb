"""One codec for TFLite and Circle files."""

from circlepass.formats.reader import read_model
from circlepass.formats.writer import check_output, format_for, model_bytes, write_model

__all__ = ["check_output", "format_for", "model_bytes", "read_model", "write_model"]
