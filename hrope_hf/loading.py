"""Loading a whole language model for training, conversion or publishing. No checkpoint's own code is run."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM


def load_config(source: str | Path, revision: str | None = None) -> Any:
    try:
        return AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    except OSError as error:
        if Path(source).exists():
            raise
        raise FileNotFoundError(
            f"{source} is not a folder here, and not a model that could be fetched from the Hub. Check the "
            f"name. (The Hub's client said: {str(error).splitlines()[0]})"
        ) from error


def load_hrope_config(source: str | Path) -> Any:
    config = load_config(source)
    if not hasattr(config, "rotary_layout"):
        raise ValueError(f"{source} is a stock {config.model_type} model. Run `hrope convert` on it first.")
    return config


def load_whole(source: str | Path | None, model_class: Any = AutoModelForCausalLM, **options: Any) -> Any:
    """Load a model, refusing the random weights that transformers would put in place of missing ones."""
    model, report = model_class.from_pretrained(
        source, trust_remote_code=False, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{source or 'The model'} lacks {len(missing)} weights of a causal language model, such as "
            f"{missing[0]}. Use a whole model, with its head, and with any adapter merged into it."
        )
    return model
