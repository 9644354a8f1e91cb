"""Where each axis goes through views, as strides."""
