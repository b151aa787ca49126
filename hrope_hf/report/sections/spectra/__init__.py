"""The sections on rotary frequencies."""
