"""How a result shows in a notebook, without its knowing how to draw."""

from collections.abc import Callable
from typing import ClassVar


class Displayable:
    # The package sets this to the report's renderer when it is imported.
    to_html: ClassVar[Callable[[object], str]]

    def _repr_html_(self) -> str:
        return Displayable.to_html(self)
