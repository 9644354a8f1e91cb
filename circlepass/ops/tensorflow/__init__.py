"""TensorFlow's operators, as a converter stores them when it finds no builtin."""
