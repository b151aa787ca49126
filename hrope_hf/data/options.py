"""The settings that say how a source is read, for every command that takes one."""

from dataclasses import dataclass

from hrope_hf.core.options import option
from hrope_hf.core.types import Record


@dataclass(kw_only=True)
class TextOptions:
    text_column: str | None = option("the column that holds the text")
    encoding: str | None = option("the files' encoding, such as cp1252; by default it is detected")

    def reading(self) -> Record:
        """These settings as keywords of `load_corpus`."""
        return {"text_column": self.text_column, "encoding": self.encoding}


@dataclass(kw_only=True)
class SourceOptions(TextOptions):
    data_config: str | None = option("the config of a Hub dataset")
    streaming: bool = option("stream a Hub dataset, and read only its first --max-documents", False)

    def reading(self) -> Record:
        return {**super().reading(), "config": self.data_config, "streaming": self.streaming}
