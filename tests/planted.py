"""For the analysis tests: maps with a planted effect, text with varied paragraphs, and slow references."""

from collections import defaultdict

import numpy as np
import torch
from support import WORDS

WELL = np.array([0, -0.15, -0.35, -0.5, -0.35, -0.2, -0.1, 0])


def draw_labels(rng, length):
    """Mostly short paragraphs with some long ones, so that every k shares distances with k = 0."""
    sizes = rng.choice([2, 3, 4, 6, 9, 30, 45], size=length, p=[0.2, 0.2, 0.2, 0.15, 0.1, 0.1, 0.05])
    return np.repeat(np.arange(length), sizes)[:length]


def curved_trend(d):
    return -1.2 * np.log1p(d) + 0.3 * np.sin(d / 5)


def well(k, d):
    return WELL[np.minimum(k, 7)]


def planted_maps(effect=well, *, documents=60, length=96, noise=0.1, jitter=0.0, seed=0, noise_seed=0):
    """Unnormalised maps with y = trend(d) + effect(k, d) + noise. `jitter` scales each document's effect."""
    rng, noise_rng = np.random.default_rng(seed), np.random.default_rng([seed, noise_seed])
    d = np.abs(np.subtract.outer(np.arange(length), np.arange(length)))
    for index in range(documents):
        labels = draw_labels(rng, length)
        k = np.abs(np.subtract.outer(labels, labels))
        y = curved_trend(d) + (1 + jitter * rng.normal()) * effect(k, d)
        if noise:
            y = y + noise * noise_rng.normal(size=y.shape)
        yield f"{seed}-{index}", np.tril(np.exp(y)), labels


def brute_force(maps, baseline="same_paragraph", reach=None):
    """{k: U} pair by pair, as docs/methods.md words it. With `reach`, the matched curve for k <= reach."""
    cells, at_distance = defaultdict(list), defaultdict(list)
    paragraphs, documents = defaultdict(set), defaultdict(set)
    for window, (name, attention, labels) in enumerate(maps):
        y, labels = np.log(np.maximum(attention, 1e-300, dtype=float)).tolist(), labels.tolist()
        for i in range(len(labels)):
            for j in range(1, i):
                d, k = i - j, labels[i] - labels[j]
                cells[d, k].append(y[i][j])
                at_distance[d].append(y[i][j])
                documents[d, k].add(name)
                if k == 0:
                    paragraphs[d].add((window, labels[i]))
    eligible = [d for d in at_distance if len(cells[d, 0]) >= 20 and len(paragraphs[d]) >= 3]
    if baseline == "linear":
        distances = [d for d, values in at_distance.items() for _ in values]
        line = np.polyfit(distances, [value for values in at_distance.values() for value in values], 1)
        level = {d: np.polyval(line, d) for d in eligible}
    else:
        level = {d: np.mean(at_distance[d] if baseline == "all_pairs" else cells[d, 0]) for d in eligible}

    curve = {}
    for k in range(1, (reach or 6) + 1):
        sizes = {d: min(len(cells[d, n]) for n in (range(reach + 1) if reach else [k])) for d in eligible}
        used = [d for d in eligible if sizes[d]]
        if sum(sizes.values()) >= 2000 and len(set().union(*(documents[d, k] for d in used))) >= 10:
            curve[k] = sum(sizes[d] * (np.mean(cells[d, k]) - level[d]) for d in used) / sum(sizes.values())
    return curve


def varied_prose(seed, words=110):
    """Made-up text whose paragraphs vary in length enough for a depth to be identifiable."""
    rng = np.random.default_rng(seed)
    paragraphs = []
    for size in np.bincount(draw_labels(rng, words)):
        sentences = np.array_split(rng.choice(WORDS.split(), size), 1 + size // 7)
        paragraphs.append(" ".join(" ".join(sentence).capitalize() + "." for sentence in sentences))
    return "\n\n".join(paragraphs)


def eager_attention(model, **inputs):
    """Every head's weights, as transformers gives them: [layers, batch, heads, T, T]."""
    backend = model.config._attn_implementation
    model.set_attn_implementation("eager")
    with torch.no_grad():
        weights = torch.stack(model(**inputs, output_attentions=True, use_cache=False).attentions)
    model.set_attn_implementation(backend)
    return weights
