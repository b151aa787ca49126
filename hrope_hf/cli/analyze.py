"""`hrope analyze`."""

from collections.abc import Sequence

from hrope_hf.analyze import AnalyzeConfig, run_analysis

from .flags import parse_config


def main(arguments: Sequence[str]) -> None:
    run_analysis(parse_config(AnalyzeConfig, "analyze", arguments))
