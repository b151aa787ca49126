"""The keywords that every analysis takes."""

from dataclasses import dataclass
from typing import Any, TypedDict

from hrope_hf.results.curves import CurveOptions
from hrope_hf.results.intervals import DRAWS

DEFAULT_CONTEXT = 1024


class Options(TypedDict, total=False):
    """`Settings` as keywords, for the annotation `**options: Unpack[Options]`."""

    tokenizer: Any
    split: str | None
    context: int | None
    max_documents: int | None
    max_windows_per_document: int | None
    rules: str | None
    device: Any
    dtype: Any
    revision: str | None
    trust_remote_code: bool
    seed: int
    draws: int
    baseline: str
    min_displacement: int
    max_displacement: int
    by_head: bool
    progress: bool
    resume_dir: Any
    distributed: bool


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/analysis.md describes each field."""

    tokenizer: Any = None
    split: str | None = None
    context: int | None = None
    max_documents: int | None = None
    max_windows_per_document: int | None = None
    rules: str | None = None
    device: Any = None
    dtype: Any = None
    revision: str | None = None
    trust_remote_code: bool = False
    seed: int = 0
    draws: int = DRAWS
    baseline: str = CurveOptions.baseline
    min_displacement: int = CurveOptions.min_displacement
    max_displacement: int = CurveOptions.max_displacement
    by_head: bool = False
    progress: bool = True
    resume_dir: Any = None
    distributed: bool = True

    def __post_init__(self) -> None:
        # Checked now, so that a slip doesn't surface after hours of forward passes.
        least = {"context": 3, "max_documents": 1, "max_windows_per_document": 1, "seed": 0, "draws": 2}
        for name, bound in least.items():
            value = getattr(self, name)
            unset = value is None and getattr(Settings, name) is None
            if not unset and not (hasattr(value, "__index__") and value >= bound):
                raise ValueError(f"{name} is {value!r}. Give a whole number, {bound} or more.")
        _ = self.curve

    @property
    def curve(self) -> CurveOptions:
        return CurveOptions(
            baseline=self.baseline,
            min_displacement=self.min_displacement,
            max_displacement=self.max_displacement,
        )
