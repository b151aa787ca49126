"""The tables of docs/results.md, and the README's."""

from itertools import product

from hrope_hf.analysis.paragraphs.corpus_statistics import STATISTICS
from hrope_hf.report.sections.paragraphs.statistics import against_depth

from . import paper
from .arms import BASELINES, CORPORA, OTHERS, PAIR, TOP_FREQUENCIES
from .cells import CORPUS_NAMES, answer, estimate, number, table
from .claims import Arms, claims, deepest_first, pair
from .contrasts import change_of_gap, depth_gap, loss_gap, shuffle_gap
from .saved import Saved
from .verdicts import bottom

_MODELS = (*PAIR, *BASELINES, *OTHERS)


def _each(arms: Arms, models: tuple[str, ...] = _MODELS) -> list[tuple[list[str], Saved]]:
    names = [(corpus, model) for corpus, model in product(CORPORA, models) if f"{corpus}/{model}" in arms]
    return [([CORPUS_NAMES[corpus], f"`{model}`"], arms[f"{corpus}/{model}"]) for corpus, model in names]


def _cost(arm: Saved, ids: str) -> str:
    losses = arm["substitute"]
    return number(losses.costs[ids], losses.intervals.get(ids))


def _loss(arm: Saved) -> str:
    return f"{arm['substitute'].losses[arm['substitute'].own]:.3f}"


def headline(arms: Arms) -> str:
    pairs = [pair(arms, corpus) for corpus in CORPORA]
    flats = [(arms[f"{corpus}/{PAIR[0]}"], arms[f"{corpus}/flat"]) for corpus in CORPORA]
    rows = [
        ["hRoPE's loss less ordinary RoPE's", *(estimate(loss_gap(*both)) for both in flats)],
        ["hRoPE's loss less its control's", *(estimate(loss_gap(*both)) for both in pairs)],
        ["hRoPE's depth less its control's", *(estimate(depth_gap(*both)) for both in pairs)],
        ["The same in the paper (the last on OpenWebText)", *map(number, paper.GAP.values())],
    ]
    return table(["", *CORPUS_NAMES.values()], rows)


def verdicts(arms: Arms) -> str:
    rows, last = [], ""
    for claim in claims(arms):
        rows.append([claim.claim * (claim.claim != last), *claim[1:-1], f"**{claim.verdict}**"])
        last = claim.claim
    return table(["Claim", "Corpus", "Paper", "Ours", "Verdict"], rows)


def corpora(arms: Arms) -> str:
    rows = []
    for corpus in CORPORA:
        arm = pair(arms, corpus)[0]
        run = arm.training
        sizes = (run["documents"], run["density"]["tokens"], arm["depth"].documents, arm["depth"].windows)
        length = f"{run['density']['mean_paragraph_tokens']:.0f}"
        rows.append([CORPUS_NAMES[corpus], *map("{:,}".format, sizes), f"{run['epochs']:.2f}", length])
    columns = [
        "Training documents",
        "Tokens",
        "Measured documents",
        "Windows",
        "Epochs",
        "Tokens a paragraph",
    ]
    return table(["Corpus", *columns], rows)


def depths(arms: Arms) -> str:
    rows = []
    for names, arm in _each(arms):
        hrope, is_hrope = pair(arms, arm.corpus)[0], names[1] == f"`{PAIR[0]}`"
        gap = "" if is_hrope else estimate(depth_gap(hrope, arm, "depth_text"))
        rows.append([*names, estimate(arm["depth"]), estimate(arm["depth_text"]), gap])
    return table(["Corpus", "Model", "On its own labels", "On the text's", "hRoPE's minus that"], rows)


def checks(arms: Arms) -> str:
    rows = []
    for names, arm in _each(arms, (*PAIR, "flat")):
        depth = arm["depth"]
        others = [number(depth.baseline_depths[name]) for name in ("all_pairs", "linear")]
        answers = map(answer, (depth.has_compression, depth.has_well))
        seeds = ", ".join(map(number, depth.seed_depths))
        figures = [number(depth.floor_depth), *others]
        rows.append([*names, seeds, depth.depth_at, *answers, *figures])
    columns = ["Each seed", "k", "Compression", "Well", "Floor", "`all_pairs`", "`linear`"]
    return table(["Corpus", "Model", *columns], rows)


def edits(arms: Arms) -> str:
    rows = [
        [*names, estimate(arm["merge"]), estimate(arm["split"]), _loss(arm), _cost(arm, "constant")]
        for names, arm in _each(arms)
    ]
    return table(["Corpus", "Model", "Merge", "Split", "Loss", "Cost of constant ids"], rows)


def against_hrope(arms: Arms) -> str:
    rows = []
    for names, arm in _each(arms, (PAIR[1], "flat")):
        hrope = pair(arms, arm.corpus)[0]
        loss, shuffles = loss_gap(hrope, arm), (arm["shuffle_text"], shuffle_gap(hrope, arm))
        rows.append([*names, estimate(loss), number(loss.detectable, spec=".3f"), *map(estimate, shuffles)])
    columns = ["hRoPE's loss minus its", "Detectable", "Its shuffle", "hRoPE's shuffle minus its"]
    return table(["Corpus", "Model", *columns], rows)


def vertices(arms: Arms) -> str:
    rows = []
    for (corpus, model), (names, arm) in zip(product(CORPORA, PAIR), _each(arms, PAIR), strict=True):
        depth = arm["depth"]
        rows.append(
            [*names, number(paper.DEPTH[model][corpus]), number(depth.vertex_depth), number(depth.depth)]
        )
    return table(["Corpus", "Model", "The paper's vertex", "Our vertex", "Our lowest point"], rows)


def statistics(arms: Arms) -> str:
    order, rows = deepest_first(arms), []
    for name, meaning in STATISTICS.items():
        found = [pair(arms, corpus)[0].statistics[name] for corpus in order]
        spec = ".1f" if name.endswith(("_length", "_life")) else ".3f"
        direction, separates = against_depth(found)
        cells = [estimate(one, spec) for one in found]
        rows.append([meaning[0].upper() + meaning[1:], *cells, direction or "", separates.text])
    return table(["Statistic", *map(CORPUS_NAMES.__getitem__, order), "Against depth", "Separates"], rows)


def sweep(arms: Arms) -> str:
    rows = []
    for top in TOP_FREQUENCIES:
        depth = arms[f"sweep/top-{top}"]["depth"]
        lowest = f"{depth.depth_at}, of 1 to {max(depth.curve)}"
        matched = f"{bottom(depth)}, of 1 to {max(depth.matched_curve)}"
        rows.append([top, estimate(depth), lowest, matched, answer(depth.has_well)])
    return table(["Top frequency, rad", "Depth", "Lowest k", "At matched distances", "Well"], rows)


def nested(arms: Arms) -> str:
    running, restarted = pair(arms, "code"), pair(arms, "nested")
    rows = [
        [f"Depth of `{model}`", *map(estimate, (old["depth"], new["depth"], depth_gap(new, old)))]
        for model, old, new in zip(PAIR, running, restarted, strict=True)
    ]
    for title, name in (("Gap, own labels", "depth"), ("Gap, the text's labels", "depth_text")):
        gaps = depth_gap(*running, name), depth_gap(*restarted, name), change_of_gap(restarted, running, name)
        rows.append([title, *(estimate(gap) for gap in gaps)])
    old, new = running[0], restarted[0]
    rows += [[f"hRoPE's {name}", estimate(old[name]), estimate(new[name]), ""] for name in ("merge", "split")]
    rows.append(["hRoPE's loss", _loss(old), _loss(new), estimate(loss_gap(new, old))])
    rows.append(["Its cost of constant ids", _cost(old, "constant"), _cost(new, "constant"), ""])
    return table(["", "`running`", "`nested`", "Change"], rows)


def pretrained(arms: Arms) -> str:
    both = pair(arms, "smollm2")
    losses = [f"{arm['substitute'].losses['true']:.3f}" for arm in both]
    rows = [
        ["Cost of constant ids", *(_cost(arm, "constant") for arm in both), ""],
        ["Uses the channel", *(answer(arm["substitute"].uses_channel) for arm in both), ""],
        ["Loss, on the ids that it was tuned with", *map(_loss, both), estimate(loss_gap(*both))],
        ["Loss, on the text's ids", *losses, estimate(loss_gap(*both, "true"))],
    ]
    same_ids = both[0], arms["smollm2/rand_axial-true-ids"]
    for title, two, name in (
        ("Depth on the text's labels, each given its own ids", both, "depth_text"),
        ("Depth on the text's labels, both given the text's ids", same_ids, "depth_text"),
        ("Depth on its own labels", both, "depth"),
    ):
        rows.append([title, *(estimate(arm[name]) for arm in two), estimate(depth_gap(*two, name))])
    return table(["", "Tuned with true ids", "With random ids", "Difference"], rows)
