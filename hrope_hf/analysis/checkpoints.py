"""From a Hub name, a folder, an adapter or a live model to a model and its tokenizer."""

import copy
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import find_adapter_config_file

from .live import evaluating, unwrap

DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "float16")}


def open_model(checkpoint: Any, *, device: Any, dtype: Any, hub: dict[str, Any]) -> Any:
    """The model to measure. `hub` has `revision` and `trust_remote_code`.

    A checkpoint is loaded on the best device, in half precision if that is a GPU. A live model is used where
    and as it is; if `device` or `dtype` asks for something else, a copy is measured.
    """
    dtype = _parse_dtype(dtype)
    device = _parse_device(device)
    if not isinstance(checkpoint, str | os.PathLike):
        model = unwrap(checkpoint)
        if device in (None, model.device) and dtype in (None, model.dtype):
            return model
        return _cast(copy.deepcopy(model), dtype).to(device=device)

    name = os.fspath(checkpoint)
    if not Path(name).is_dir() and (isinstance(checkpoint, os.PathLike) or _looks_like_path(name)):
        raise FileNotFoundError(
            f"There is no checkpoint folder at {name}. Give the folder that holds config.json, or a Hub name."
        )
    device = device or _best_device()
    if dtype is None and device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    with _explaining(name):
        adapter = find_adapter_config_file(name, revision=hub["revision"])
    load = _load_adapter if adapter else _load_weights
    return unwrap(load(name, dtype or torch.float32, hub)).to(device)


def open_tokenizer(tokenizer: Any, checkpoint: Any, model: Any, hub: dict[str, Any]) -> Any:
    """The caller's tokenizer, or else the one saved with the checkpoint or with an adapter's base."""
    if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    named = isinstance(checkpoint, str | os.PathLike)
    if tokenizer is not None:
        sources = [(tokenizer, hub["revision"] if tokenizer == checkpoint else None)]
    else:
        sources = [(checkpoint, hub["revision"])] * named + [
            (model.name_or_path, None if named else hub["revision"])
        ]
    cause = None
    for source, revision in sources:
        if not source:
            continue
        try:
            loaded = AutoTokenizer.from_pretrained(source, **{**hub, "revision": revision})
        except (OSError, ValueError) as error:
            cause = error
            continue
        # A folder without tokenizer files can yield a tokenizer that knows only its special tokens.
        if len(loaded) > len(set(loaded.all_special_tokens)) + 1:
            return loaded
    place = f"at {os.fspath(sources[0][0])}" if sources[0][0] else "for this model"
    raise ValueError(
        f"No tokenizer was found {place}. Pass tokenizer= (a name, a folder or a tokenizer), or --tokenizer."
    ) from cause


def context_limit(config: Any) -> int | None:
    """The most tokens that the model takes, or None if it has no limit."""
    config = config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


def is_causal(model: Any) -> bool:
    """Whether a later token leaves earlier states alone. Asking the model beats trusting its class."""
    if getattr(model.config, "is_encoder_decoder", False) or model.main_input_name != "input_ids":
        return False
    if hasattr(model, "get_coordinates"):
        return True
    tokens = torch.tensor([[3, 4, 5, 6], [3, 4, 7, 8]], device=model.device)
    with evaluating(model):
        states = model.base_model(input_ids=tokens, attention_mask=torch.ones_like(tokens))[0].float()
    change = (states[0] - states[1]).norm(dim=-1)
    # Well above rounding, and well below what even an untrained encoder shows.
    return not bool(change[:2].max() > torch.finfo(model.dtype).eps ** 0.6 * states[0, :2].norm())


def _load_weights(name: str, dtype: torch.dtype, hub: dict[str, Any]) -> Any:
    with _explaining(name):
        config = AutoConfig.from_pretrained(name, **hub)
        has_head = any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in config.architectures or ())
        if not config.architectures:
            has_head = type(config) in AutoModelForCausalLM._model_mapping
        model, report = (AutoModelForCausalLM if has_head else AutoModel).from_pretrained(
            name, dtype=dtype, output_loading_info=True, **hub
        )
    # transformers fills absent weights at random, and the analysis would then measure noise.
    missing = sorted(key for key in report["missing_keys"] if "pooler." not in key)
    if has_head and missing and not any(key.startswith(f"{model.base_model_prefix}.") for key in missing):
        return model.base_model
    if missing:
        raise ValueError(
            f"The checkpoint {name} lacks {len(missing)} of its model's weights, such as {missing[0]}. "
            "Save or download it again."
        )
    return model


def _load_adapter(name: str, dtype: torch.dtype, hub: dict[str, Any]) -> Any:
    try:
        from peft import PeftConfig, PeftModel
    except ImportError as error:
        raise ValueError(f"{name} is a PEFT adapter. Run `pip install peft` to load it.") from error
    with _explaining(name):
        config = PeftConfig.from_pretrained(name, revision=hub["revision"])
    if not config.base_model_name_or_path:
        raise ValueError(
            f"The adapter {name} names no base model. Load the two with PEFT, and pass the model."
        )
    base = _load_weights(config.base_model_name_or_path, dtype, {**hub, "revision": config.revision})
    with _explaining(name):
        return PeftModel.from_pretrained(base, name, revision=hub["revision"])


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    """Reword the many errors of loading as a cause and a fix."""
    try:
        yield
    except (SafetensorError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"The weights of {name} are truncated or damaged ({error}). Save or download them again."
        ) from error
    except (OSError, ValueError, RuntimeError) as error:
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"The checkpoint {name} needs to run its own code. If you trust it, pass "
                "trust_remote_code=True, or --trust-remote-code."
            ) from error
        cause = str(error).strip().partition("\n")[0]
        raise (OSError if isinstance(error, OSError) else ValueError)(
            f"The checkpoint {name} can't be loaded: {cause} Check the name, and that its config.json and "
            "weights are there and whole."
        ) from error


def _cast(model: Any, dtype: torch.dtype | None) -> Any:
    """Cast the weights alone, as loading does: `.to(bfloat16)` would round the rotary frequencies too."""
    for name, parameter in model.named_parameters() if dtype else ():
        if parameter.is_floating_point() and "rotary_emb" not in name:
            parameter.data = parameter.data.to(dtype)
    return model


def _looks_like_path(name: str) -> bool:
    return Path(name).exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1 or not name


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _parse_device(device: Any) -> torch.device | None:
    if device in (None, "auto"):
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"The device {device!r} is not available. Use cpu, or leave it unset.") from error


def _parse_dtype(dtype: Any) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    if DTYPES.get(dtype, dtype) not in DTYPES.values():
        raise ValueError(f"Unknown dtype {dtype!r}. Choose from {', '.join(DTYPES)}.")
    return DTYPES.get(dtype, dtype)
