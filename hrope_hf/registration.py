"""All that importing the package changes in other libraries: it tells them of the hRoPE classes."""

import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

import transformers

from .model.configuration_hrope import config_class
from .model.families import FAMILIES, HEADS
from .model.modeling_hrope import model_class, tell_trainer
from .model.tokenization_hrope import HRopeTokenizer

PEFT_TABLES = "peft.utils"


def register() -> None:
    for model_type in FAMILIES:
        config = config_class(model_type)
        transformers.AutoConfig.register(config.model_type, config, exist_ok=True)
        transformers.AutoTokenizer.register(config, HRopeTokenizer, exist_ok=True)
        config._on_use = staticmethod(partial(_register_models, model_type))
    _register_models("llama")
    if tables := sys.modules.get(PEFT_TABLES):
        _tell_peft(tables)
    else:
        sys.meta_path.insert(0, _PeftWatcher())


@cache
def _register_models(model_type: str) -> None:
    """Importing every stock decoder would be slow, and an Auto class needs a config before it looks."""
    for auto_class in HEADS:
        model = model_class(model_type, auto_class)
        getattr(transformers, auto_class).register(model.config_class, model, exist_ok=True)
    tell_trainer(model_class(model_type))


def _tell_peft(tables: ModuleType) -> None:
    """Let `LoraConfig()` adapt the queries and values, as on Llama. PEFT looks them up by model type."""
    targets = getattr(tables, "TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING", {})
    for model_type, family in FAMILIES.items():
        targets.setdefault(config_class(model_type).model_type, list(family.lora_targets))


class _PeftWatcher:
    """Tells PEFT when the user imports it. Importing it here would slow everyone who doesn't."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == PEFT_TABLES else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                _tell_peft(module)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec
