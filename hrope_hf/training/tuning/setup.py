"""Settling a run's `Tuning`, and putting it into the model and Trainer's arguments."""

import dataclasses
import os
import warnings

import numpy as np
import pyarrow.compute
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import PreTrainedModel, TrainingArguments
from transformers.training_args import OptimizerNames

from hrope_hf.core.options import fields_of
from hrope_hf.core.types import Fields, Record
from hrope_hf.training.config import STOCK_PRECISIONS, TrainConfig
from hrope_hf.training.trainer import collate

from .choice import MANY_LOGITS, Abilities, Tuning, Workload, choose, stock_precision
from .step import Batch, Nats, find_mismatch, has_float32, install, make_nats


def asked_for(config: TrainConfig, device: str, recorded: Fields) -> Record:
    """The choices that aren't ours to make: the user's, and those `recorded` by the run that is resumed."""
    asked = {name: value for name, value in fields_of(config, Tuning).items() if value is not None}
    if (stock := stock_precision(config.trainer)) and asked.setdefault("precision", stock) != stock:
        raise ValueError(
            f"precision is {asked['precision']}, but Trainer's flags or accelerate's config ask for {stock}. "
            "Keep one."
        )
    for name, value in {**asked, "device": device}.items():
        if recorded.get(name, value) != value:
            raise ValueError(
                f"Can't resume {config.out}: {name} was {recorded[name]!r} and is now {value!r}. Restore "
                "that, or choose another folder."
            )
    return {**asked, **{name: recorded[name] for name in vars(Tuning()) if name in recorded}}


def tune(
    model: PreTrainedModel, windows: Dataset, config: TrainConfig, args: TrainingArguments, recorded: Fields
) -> tuple[Tuning, Record]:
    """Prepare `model` and `args` for a Trainer. Gives the tuning, and what the run records of it."""
    abilities, work = Abilities.of(args.device), _workload(model, windows, args)
    asked = asked_for(config, abilities.device, recorded)
    tuning = choose(abilities, work, asked)
    if tuning != Tuning() and not work.is_left_to_trainer:
        model.to(args.device).train()
        if args.gradient_checkpointing:
            model.gradient_checkpointing_enable(
                gradient_checkpointing_kwargs=args.gradient_checkpointing_kwargs
            )
        batch = collate([windows[row % len(windows)] for row in range(work.rows)])
        batch = {name: rows.to(args.device) for name, rows in batch.items()}
        tuning, nats = _checked(model, tuning, asked, batch, work.length)
        install(model, nats)

    if tuning.precision != "float32":
        args.mixed_precision = STOCK_PRECISIONS[tuning.precision]
        setattr(args, args.mixed_precision, True)
    args.optim = OptimizerNames(recorded.get("optimizer", args.optim))
    if tuning.lean_loss and "per_device_eval_batch_size" not in config.trainer:
        fitting = max(1, MANY_LOGITS // (work.length * work.vocabulary))
        args.per_device_eval_batch_size = min(args.per_device_eval_batch_size, fitting)
    return tuning, {**vars(tuning), "optimizer": args.optim.value, "device": abilities.device}


def _workload(model: PreTrainedModel, windows: Dataset, args: TrainingArguments) -> Workload:
    lengths = pyarrow.compute.list_value_length(windows.data.column("input_ids")).to_numpy()
    rows = args.per_device_train_batch_size
    launched = [os.environ.get(f"ACCELERATE_USE_{name}", "").lower() for name in ("FSDP", "DEEPSPEED")]
    is_sharded = args.fsdp or args.deepspeed or "true" in launched
    is_compiled = args.torch_compile or os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"
    has_router_loss = getattr(model.config, "output_router_logits", False)
    is_capped = getattr(model.config, "final_logit_softcapping", None) is not None
    return Workload(
        passes=args.max_steps * args.gradient_accumulation_steps,
        rows=rows,
        length=int(lengths.max()),
        usual_length=int(np.quantile(lengths, rows / (rows + 1))),
        width=model.config.hidden_size,
        vocabulary=model.config.vocab_size,
        alters_logits=is_capped or getattr(model.config, "logits_scaling", 1) != 1,
        is_left_to_trainer=bool(
            is_sharded
            or is_compiled
            or has_router_loss
            or args.label_smoothing_factor
            or args.use_liger_kernel
        ),
    )


def _checked(
    model: PreTrainedModel, tuning: Tuning, asked: Fields, batch: Batch, length: int
) -> tuple[Tuning, Nats]:
    """`tuning` and its pass, less any of our own choices without which it matches the plain pass."""
    plain_precision = asked.get("precision", "float32") if has_float32(model) else tuning.precision
    plain = vars(Tuning(plain_precision))
    while True:
        nats = make_nats(model, tuning, length)
        extras = [name for name in reversed(plain) if getattr(tuning, name) != plain[name]]
        if not extras:
            return tuning, nats
        # Every process has to come to the same choice.
        found = gather_object([find_mismatch(model, nats, batch, tuning.precision, plain_precision)])
        mismatch = next(filter(None, found), None)
        if mismatch is None:
            return tuning, nats
        problem = f"Training in {tuning} doesn't match the plain pass here: {mismatch}."
        name = next((name for name in extras if name not in asked), None)
        if name is None:
            raise ValueError(f"{problem} Start a run with --no-compile and --no-lean-loss.")
        tuning = dataclasses.replace(tuning, **{name: plain[name]})
        warnings.warn(f"{problem} Falling back on {tuning}.", stacklevel=2)
