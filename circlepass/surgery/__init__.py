"""Edits of a model's interface: its inputs, its outputs and their shapes."""
