"""What a model needs of a microcontroller's RAM, and how it can do with less."""
