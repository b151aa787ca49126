"""Reduce attention maps to sums over token pairs, by paragraph displacement k and distance d. Arrays only."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MIN_BASELINE_PAIRS = 20
MIN_BASELINE_PARAGRAPHS = 3
ROWS = 64  # queries reduced at a time, so that the index arrays stay in cache

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PairSums:
    """One model's log attention y, summed by document, displacement k and eligible distance d."""

    documents: np.ndarray  # int64 [documents], ascending: a hash of each document, never its name or text
    distances: np.ndarray  # int64 [distances]: the eligible d
    sums: np.ndarray  # float32 [documents, K + 2, distances]: k = 0...K, then every larger k together
    counts: np.ndarray  # int32, of the same shape: the number of pairs
    moments: np.ndarray  # float64 [documents, 5]: sums of 1, d, d*d, y and d*y over all pairs


def document_key(*parts: object) -> int:
    """A number that identifies a document in a result without revealing it."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], signed=True)


def take_log(attention: np.ndarray) -> np.ndarray:
    """y = log(attention), in place. A pair that the model can't see is -inf, and is left out later."""
    with np.errstate(divide="ignore"):
        return np.log(attention, out=attention)


def cell_index(labels: np.ndarray, start: int, stop: int, max_displacement: int) -> np.ndarray:
    """For queries start...stop and keys 0...stop, each pair's place in a flat [K + 2, T] table.

    Pairs that are not measured (the key is the window's first token, the query itself, or later) go to
    place 0, which no real pair has, since its distance is zero.
    """
    # Each row of distances is the one above moved along by a place, so a view of one range holds them all.
    distance = sliding_window_view(np.arange(stop - 1, start - stop, -1), stop)[::-1]
    rows = labels[:stop].astype(np.int64) * len(labels)
    index = rows[start:, None] - rows
    np.minimum(index, (max_displacement + 1) * len(labels), out=index)
    index += distance
    index[:, start:] *= distance[:, start:] > 0
    index[:, 0] = 0
    return index


def window_cells(y: np.ndarray, labels: np.ndarray, max_displacement: int) -> np.ndarray:
    """Sums and counts, float64 [2, K + 2, T], of one window's y [T, T] under its paragraph labels [T]."""
    length = len(labels)
    cells = np.zeros((2, (max_displacement + 2) * length))
    for start, stop in _row_blocks(length):
        values = y[start:stop, :stop]
        index = cell_index(labels, start, stop, max_displacement)
        index[values == -np.inf] = 0
        cells[0] += np.bincount(index.ravel(), values.ravel(), cells.shape[1])
        cells[1] += np.bincount(index.ravel(), minlength=cells.shape[1])
    cells[:, 0] = 0
    return cells.reshape(2, -1, length)


def add_padded(total: np.ndarray | None, part: np.ndarray) -> np.ndarray:
    """`total + part`, where the smaller counts as padded with zeros. Reuses `total` when it can."""
    if total is None:
        return part.copy()
    if any(new > old for new, old in zip(part.shape, total.shape, strict=True)):
        growth = [(0, max(new - old, 0)) for new, old in zip(part.shape, total.shape, strict=True)]
        total = np.pad(total, growth)
    total[tuple(slice(size) for size in part.shape)] += part
    return total


def add_to_mean_map(totals: Arrays, y: np.ndarray) -> None:
    """Add a window to the running sum of y(i, j) across windows, from which the floor comes."""
    for start, stop in _row_blocks(len(y)):
        # By blocks of rows, which leaves out the empty upper triangle.
        block = y[start:stop, :stop].astype(np.float64)
        hidden = block == -np.inf
        block[hidden] = 0
        for name, part in ((f"map/{start}", block), (f"seen/{start}", (~hidden).astype(np.int32))):
            totals[name] = add_padded(totals.get(name), part)
    totals["map/windows"] = add_padded(totals.get("map/windows"), np.ones(len(y)))


def mean_map(totals: Mapping[str, np.ndarray]) -> np.ndarray:
    """The mean of y(i, j) over the windows in which i sees j: float32 [T, T], -inf if in none."""
    length = len(totals.get("map/windows", ()))
    mean = np.full((length, length), -np.inf, np.float32)
    for start, stop in _row_blocks(length):
        seen = totals[f"seen/{start}"]
        np.divide(totals[f"map/{start}"], seen, out=mean[start:stop, :stop], where=seen > 0)
    return mean


def add_window(document: Arrays, y: np.ndarray, labels: np.ndarray, max_displacement: int) -> None:
    """Add a window to its document's record, which keeps the labels only as the paragraphs' lengths."""
    document["cells"] = add_padded(document.get("cells"), window_cells(y, labels, max_displacement))
    values, lengths = np.unique(labels, return_counts=True)
    opens_window = np.arange(len(values)) == 0
    rows = np.stack([opens_window, values, lengths], axis=1)
    document["paragraphs"] = np.concatenate([document.get("paragraphs", rows[:0]), rows])


def close_document(document: Arrays) -> Arrays:
    """The compact form of a finished document's record."""
    if not document:
        return {}
    sums, counts = document["cells"]
    return {
        "sums": sums.astype(np.float32),
        "counts": counts.astype(np.min_scalar_type(int(counts.max()))),
        "moments": _moments(document["cells"]),
        "paragraphs": document["paragraphs"],
    }


def window_labels(documents: Mapping[int, Arrays]) -> Iterator[np.ndarray]:
    """The paragraph labels [T] of every window that was added."""
    for key in sorted(documents):
        if documents[key]:
            rows = documents[key]["paragraphs"]
            for window in np.split(rows, np.flatnonzero(rows[:, 0])[1:]):
                yield np.repeat(window[:, 1], window[:, 2])


def collect(documents: Mapping[int, Arrays], max_displacement: int) -> PairSums:
    """Stack closed documents, keeping only the distances that have a sound same-paragraph baseline."""
    keys = sorted(documents)
    distances = _eligible_distances([documents[key] for key in keys if documents[key]])
    shape = (len(keys), max_displacement + 2, len(distances))
    sums, counts, moments = np.zeros(shape, np.float32), np.zeros(shape, np.int32), np.zeros((len(keys), 5))
    for row, key in enumerate(keys):
        if document := documents[key]:
            reached = distances[distances < document["sums"].shape[1]]
            sums[row, :, : len(reached)] = document["sums"][:, reached]
            counts[row, :, : len(reached)] = document["counts"][:, reached]
            moments[row] = document["moments"]
    return PairSums(
        documents=np.array(keys, np.int64), distances=distances, sums=sums, counts=counts, moments=moments
    )


def floor_sums(y: np.ndarray, documents: Mapping[int, Arrays], measured: PairSums) -> PairSums:
    """The one map `y` scored on every window's labels, for the documents and distances of `measured`."""
    max_displacement = measured.sums.shape[1] - 2
    sums, counts, moments = map(np.zeros_like, (measured.sums, measured.counts, measured.moments))
    for row, key in enumerate(measured.documents.tolist()):
        cells = np.zeros((2, max_displacement + 2, len(y)))
        for labels in window_labels({key: documents[key]}):
            cells = add_padded(cells, window_cells(y, labels, max_displacement))
        sums[row], counts[row] = cells[..., measured.distances]
        moments[row] = _moments(cells)
    # They differ only where windows hide different pairs.
    counts = measured.counts if np.array_equal(counts, measured.counts) else counts
    return replace(measured, sums=sums, counts=counts, moments=moments)


def pool(cells: np.ndarray, distances: np.ndarray) -> PairSums:
    """Sums and counts [2, K + 2, T] as if they were one document's."""
    sums, counts = cells[:, None][..., distances]
    moments = _moments(cells)[None]
    return PairSums(documents=np.zeros(1), distances=distances, sums=sums, counts=counts, moments=moments)


def _moments(cells: np.ndarray) -> np.ndarray:
    y, n = cells.sum(1)
    d = np.arange(len(n))
    return np.array([n.sum(), n @ d, n @ d**2, y.sum(), y @ d])


def _eligible_distances(documents: Sequence[Arrays]) -> np.ndarray:
    pairs = np.zeros(1, np.int64)
    spans = [0] * MIN_BASELINE_PARAGRAPHS
    for document in documents:
        pairs = add_padded(pairs, document["counts"][0].astype(np.int64))
        opens_window, _, lengths = document["paragraphs"].T
        # A paragraph of n tokens has pairs up to distance n - 1; one less where it holds the sink.
        spans = sorted([*spans, *(lengths - 1 - opens_window)])[-MIN_BASELINE_PARAGRAPHS:]
    return np.flatnonzero((pairs >= MIN_BASELINE_PAIRS) & (np.arange(len(pairs)) <= spans[0]))


def _row_blocks(length: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + ROWS, length)) for start in range(0, length, ROWS))
