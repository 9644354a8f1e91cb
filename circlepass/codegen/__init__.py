"""A model as C++ source for TFLite Micro."""
