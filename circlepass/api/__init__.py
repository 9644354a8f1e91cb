"""The Python interface. `circlepass.__all__` names what is public."""
