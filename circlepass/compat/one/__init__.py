"""The flags of Samsung ONE's circle2circle, each as a pass of the same name."""
