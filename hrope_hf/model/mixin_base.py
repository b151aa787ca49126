"""A base that tells type checkers what the mixins are mixed into. At run time it is `object`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from .configuration_hrope import HRopeConfig

    class ModelBase(PreTrainedModel):
        config: HRopeConfig

else:
    ModelBase = object
