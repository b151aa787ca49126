"""All that importing the package changes in other libraries: it tells them of the hRoPE classes."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

import transformers

from .model.configuration_hrope import CONFIGS
from .model.modeling_hrope import MODELS, tell_trainer
from .model.tokenization_hrope import HRopeTokenizer

PEFT_TABLES = "peft.utils"


def register() -> None:
    for family, config_class in CONFIGS.items():
        transformers.AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
        transformers.AutoTokenizer.register(config_class, HRopeTokenizer, exist_ok=True)
        for auto_class, model_class in MODELS[family].items():
            getattr(transformers, auto_class).register(config_class, model_class, exist_ok=True)
        tell_trainer(MODELS[family]["AutoModelForCausalLM"])
    if tables := sys.modules.get(PEFT_TABLES):
        _tell_peft(tables)
    else:
        sys.meta_path.insert(0, _PeftWatcher())


def _tell_peft(tables: ModuleType) -> None:
    """Let `LoraConfig()` adapt the same modules as on the stock decoder. PEFT looks them up by model type."""
    targets = getattr(tables, "TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING", {})
    for family in CONFIGS.keys() & targets.keys():
        targets.setdefault(CONFIGS[family].model_type, targets[family])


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
