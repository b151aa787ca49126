"""One training run on transformers' Trainer."""

from .config import TrainConfig
from .ramp import FrequencyRamp
from .run import train

__all__ = ["FrequencyRamp", "TrainConfig", "train"]
