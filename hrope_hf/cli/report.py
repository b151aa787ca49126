"""`hrope report`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hrope_hf.core.folders import claim_folder, locked
from hrope_hf.core.options import check_list
from hrope_hf.study.measurement import finish
from hrope_hf.study.pooling import pool_results

from .flags import parse_config


@dataclass(kw_only=True)
class ReportConfig:
    """Make one report from saved results, with no model."""

    folders: list[str] = field(metadata={"help": "the folders of studies or analyses", "positional": True})
    out: str = field(metadata={"help": "a new folder, or the one folder given, to draw its report again"})


def main(arguments: Sequence[str]) -> None:
    config = parse_config(ReportConfig, "report", arguments)
    check_list("folders", config.folders)
    results, out = pool_results(config.folders), Path(config.out)
    in_place = [Path(folder).resolve() for folder in config.folders] == [out.resolve()]
    with locked(out if in_place else claim_folder(out)):
        finish(results, out, save=not in_place)
