"""What ONE's one-quantize does, on our quantiser."""
