"""The quantiser: calibrate, choose a precision for each operator, and build the model anew."""
