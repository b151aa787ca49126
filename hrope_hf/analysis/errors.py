"""Why an analysis doesn't apply to a model."""

from transformers import PreTrainedModel


class NotApplicable(ValueError):
    """The analysis can't be done on this kind of model. A suite records the reason and goes on."""


def no_coordinates(model: PreTrainedModel) -> str:
    """Why a stock model can't take a coordinate intervention."""
    return (
        f"{type(model).__name__} has only token positions, so there is no paragraph or sentence coordinate "
        "to edit. `hrope convert` gives a rotary model these coordinates; the text-level merge and split "
        "work on any model."
    )
