"""From a command's arguments to its config dataclass, and from an error to a message."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.utils import logging

from .flags import build_parser, make_config

# command: (module, its config dataclass, its function)
COMMANDS = {
    "study": (".study", "StudyConfig", "run_study"),
    "train": (".training", "TrainConfig", "train"),
    "analyze": (".analyze", "AnalyzeConfig", "run_analysis"),
    "convert": (".convert", "ConvertConfig", "run_conversion"),
    "segment": (".cli.segment", "SegmentConfig", "segment"),
    "publish": (".publish", "PublishConfig", "publish"),
}
USER_ERRORS = (ValueError, OSError, StrictDataclassError, SafetensorError)


def run_command(command: str, arguments: Sequence[str]) -> int:
    """Run a command and return its exit status. Set HROPE_DEBUG=1 to see an error's traceback."""
    module_name, config_name, function_name = COMMANDS[command]
    module = import_module(module_name, "hrope_hf")
    config_class = getattr(module, config_name)
    parser = build_parser(config_class, f"hrope {command}")
    if command == "train":
        parser.epilog = (
            "Any flag of transformers' Trainer works too, such as --bf16 or --gradient_checkpointing."
        )
    flags, rest = parser.parse_known_args(arguments)
    if rest and command != "train":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        flags.trainer = {**getattr(flags, "trainer", {}), **_trainer_flags(parser, rest)}

    if command in ("train", "study"):
        import_module(".training.memory", "hrope_hf").keep_freed_memory()

    def show_warning(message: Any, *details: Any, **more: Any) -> None:
        print(f"hrope {command}: warning: {message}", file=sys.stderr)

    # Bars for loading and saving weights would drown the command's own output.
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            getattr(module, function_name)(make_config(config_class, vars(flags)))
    except KeyboardInterrupt:
        print(f"\nhrope {command}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("HROPE_DEBUG"):
            raise
        # Other libraries answer bad settings with errors of any type, whose text may not stand alone.
        hint = f"{type(error).__name__}: {error}\nSet HROPE_DEBUG=1 to see where it came from."
        print(f"hrope {command}: error: {error if isinstance(error, USER_ERRORS) else hint}", file=sys.stderr)
        return 1
    finally:
        if bars:
            logging.enable_progress_bar()
    return 0


def _trainer_flags(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> dict[str, Any]:
    """The TrainingArguments that these flags name, and none of the defaults."""
    from transformers import HfArgumentParser, TrainingArguments

    trainer_parser = HfArgumentParser(
        TrainingArguments, allow_abbrev=False, prog=parser.prog, usage=parser.usage
    )
    for action in trainer_parser._actions:
        action.default = argparse.SUPPRESS
    return vars(trainer_parser.parse_args(arguments))
