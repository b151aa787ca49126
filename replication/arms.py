"""What is trained and measured. An arm is one model on one corpus, with all of its seeds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hrope_hf import StudyConfig, convert, load_corpus, run_study
from hrope_hf.analyze import AnalyzeConfig, run_analysis
from hrope_hf.study.presets import PRESETS

CORPORA = ("code", "wikitext2", "web")
PAIR = ("hrope_axial", "rand_axial")
BASELINES = ("flat", "sent_axial", "period_axial")
# Not in the paper. They run on the code corpus alone, so that every variant has a card.
OTHERS = ("hrope_mixed", "nope")
TOP_FREQUENCIES = (1, 0.5, 0.25)
SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOL_DOCUMENTS = 200
# The first seed of each of the pair, on code.
CHECKPOINTS = Path(__file__).parents[1] / "model_cards" / "checkpoints"

_SEEDS = [0, 1, 2]
_EDITS = ["depth", "merge", "split", "substitute"]
# A ladder four times slower may put the well four times further out.
_WIDE_DEPTH = {"analyses": ["depth"], "max_displacement": 16}
# When a control is given the text's ids too, a gap is what the models learned and not what they are given.
_TRUE_IDS = {"analyses": ["depth"], "options": {"depth": {"rotate_by": "text"}}}
_SMOL_LIMITS = {"max_documents": 24, "max_windows_per_document": 1, "window_limits": {"depth": 2}}


@dataclass(frozen=True)
class Arm:
    name: str  # GROUP/MODEL
    corpus: str
    study: dict[str, Any] = field(default_factory=dict)  # how it differs from the `small` preset
    # A checkpoint to measure again, in place of training. A relative path is inside an earlier arm's study.
    measures: Path | None = None


def _arms() -> list[Arm]:
    arms = []
    for corpus in CORPORA:
        for variant in (*PAIR, *BASELINES, *(OTHERS if corpus == "code" else ())):
            analyses = [*_EDITS, "shuffle"] + ["corpus_statistics"] * (variant == "hrope_axial")
            study = {"variants": [variant], "seeds": _SEEDS if variant in PAIR else [0], "analyses": analyses}
            arms.append(Arm(f"{corpus}/{variant}", corpus, study))
    arms.append(Arm("sweep/top-1", "code", _WIDE_DEPTH, measures=CHECKPOINTS / "hrope_axial"))
    for top in TOP_FREQUENCIES[1:]:
        study = {"variants": ["hrope_axial"], "seeds": [0], "training": {"paragraph_top_frequency": top}}
        arms.append(Arm(f"sweep/top-{top}", "code", study | _WIDE_DEPTH))
    for variant in PAIR:
        study = {"variants": [variant], "seeds": _SEEDS, "analyses": _EDITS, "indexing": "nested"}
        arms.append(Arm(f"nested/{variant}", "code", study))
    for variant in PAIR:
        study = {
            "variants": [variant],
            "seeds": [0],
            "analyses": ["substitute", "depth"],
            "batch_size": 1,
            "max_steps": 80,
            **_SMOL_LIMITS,
            "training": {
                "max_documents": SMOL_DOCUMENTS,
                "max_eval_windows": 8,
                "trainer": {"eval_strategy": "no", "save_strategy": "no"},
            },
        }
        arms.append(Arm(f"smollm2/{variant}", "code", study))
    control = Path("smollm2", "rand_axial", "code", "rand_axial", "seed-0")
    study = {**_TRUE_IDS, **_SMOL_LIMITS, "context": 512}
    arms.append(Arm("smollm2/rand_axial-true-ids", "code", study, measures=control))
    study = _TRUE_IDS | _WIDE_DEPTH
    arms.append(Arm("swap/rand_axial-true-ids", "code", study, measures=CHECKPOINTS / "rand_axial"))
    return arms


ARMS = {arm.name: arm for arm in _arms()}


def run_arm(arm: Arm, data: Path, out: Path) -> Path:
    """Run or resume an arm in `out`, and return its folder. `data` holds the wikitext2 and web folders."""
    source = "python-stdlib" if arm.corpus == "code" else str(data / arm.corpus)
    common: dict[str, Any] = {"out": out / arm.name, "resume": True, **arm.study}
    if arm.measures:
        small = PRESETS["small"]
        limits = {
            name: small[name] for name in ("max_documents", "max_windows_per_document", "window_limits")
        }
        checkpoint = out / arm.measures
        if not checkpoint.exists():
            raise FileNotFoundError(f"{arm.name} measures {checkpoint}. Run the arm that trains it first.")
        config = AnalyzeConfig(checkpoints=[checkpoint], data=source, split="validation", **limits | common)
        return run_analysis(config)
    if arm.name.startswith("smollm2/"):
        common["training"] = {**common["training"], "from_checkpoint": str(_converted(source, out))}
    return run_study(StudyConfig(preset="small", data={arm.corpus: source}, **common))


def _converted(source: str, out: Path) -> Path:
    folder = out / "smollm2" / "SmolLM2-135M-axial"
    if not folder.exists():
        model, tokenizer = convert(SMOL, corpus=load_corpus(source, "train", max_documents=SMOL_DOCUMENTS))
        unfinished = folder.with_suffix(".partial")
        model.save_pretrained(unfinished)
        tokenizer.save_pretrained(unfinished)
        unfinished.rename(folder)
    return folder
