"""`hrope publish`."""

from collections.abc import Sequence

from hrope_hf.publish import PublishConfig, publish

from .flags import parse_config


def main(arguments: Sequence[str]) -> None:
    publish(parse_config(PublishConfig, "publish", arguments))
