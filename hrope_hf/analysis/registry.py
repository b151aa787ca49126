"""The named analyses, which `run_analyses`, `hrope analyze` and studies choose from."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Literal, TypeVar, cast, get_args, get_origin

from hrope_hf.core.options import check_among, checks_keywords
from hrope_hf.core.types import Fields
from hrope_hf.results.base import Result

from .subject.subject import Needs, Subject

Measure = Callable[..., Result | Mapping[str, Result]]
Declared = TypeVar("Declared", bound=Measure)


@dataclass(frozen=True)
class Analysis:
    """What `register_analysis` declared."""

    measure: Measure
    names: tuple[str, ...]
    needs: Needs
    of_corpus: bool

    @property
    def help(self) -> str:
        return (inspect.getdoc(self.measure) or "").partition("\n")[0]

    @property
    def options(self) -> list[str]:
        parameters = inspect.signature(self.measure).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]

    def run(self, subject: Subject, names: Sequence[str], options: Fields) -> Mapping[str, Result]:
        subject.require(self.needs)
        found = self.measure(subject, *([names] if len(self.names) > 1 else []), **options)
        return {names[0]: found} if isinstance(found, Result) else found


ANALYSES: dict[str, Analysis] = {}


@checks_keywords
def register_analysis(
    *names: str, needs: Needs = "backbone", of_corpus: bool = False
) -> Callable[[Declared], Declared]:
    """Make `function(subject, *, option=default, ...)` an analysis that can be asked for by name.

    It returns a `Result`, or several by name. It may raise `NotApplicable` for a model that it can't measure.

    Args:
        names: Several are for analyses that share their passes. The function's second argument is then the
            names that were asked for with the same options.
        needs: A causal "backbone", a causal model with its "head", or any model, even an "encoder".
        of_corpus: It reads no model, so it is run once for each corpus.
    """
    check_among("needs", needs, get_args(Needs))

    def register(measure: Declared) -> Declared:
        @wraps(measure)
        def stamped(subject: Subject, *args: object, **kwargs: object) -> Result | Mapping[str, Result]:
            found = measure(subject, *args, **kwargs)
            if isinstance(found, Result):
                return subject.stamp(found)
            return {name: subject.stamp(result) for name, result in found.items()}

        for name in names:
            # A notebook's cell may be run twice.
            if name in ANALYSES and ANALYSES[name].measure.__module__ != measure.__module__:
                raise ValueError(f"There is already an analysis called {name!r}. Choose another name.")
            ANALYSES[name] = Analysis(stamped, names, needs, of_corpus)
        return cast(Declared, stamped)

    return register


def check_analyses(names: Iterable[str], options: Mapping[str, Fields]) -> None:
    """Refuse an unknown analysis, and an option that its analysis lacks."""
    for name in (*names, *options):
        check_among("analysis", name, ANALYSES)
    for name, given in options.items():
        known = ANALYSES[name].options
        if not isinstance(given, Mapping) or not set(given) <= set(known):
            raise ValueError(
                f"The options of {name} are {given!r}. Give a mapping with any of: "
                f"{', '.join(known) or 'nothing'}."
            )
        parameters = inspect.signature(ANALYSES[name].measure).parameters
        for option, value in given.items():
            if get_origin(choices := parameters[option].annotation) is Literal:
                check_among(option, value, get_args(choices))


def least_need(names: Iterable[str]) -> Needs:
    """A model that is not causal is an error, and not a page of skips, unless something can measure it."""
    return "encoder" if any(ANALYSES[name].needs == "encoder" for name in names) else "backbone"
