"""`hrope study`."""

from collections.abc import Sequence

from hrope_hf.study import StudyConfig, run_study
from hrope_hf.training.memory import keep_freed_memory

from .flags import parse_config


def main(arguments: Sequence[str]) -> None:
    config = parse_config(StudyConfig, "study", arguments)
    keep_freed_memory()
    run_study(config)
