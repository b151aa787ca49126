"""The output folder of a study or an analysis: one piece of work, and one writer at a time."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .analysis import Results
from .analysis.storage import package_versions
from .files import claim_folder, read_json, write_json
from .report import write_report
from .report.headlines import summary_text

PLAN_FILE = "plan.json"
_LOCK_FILE = ".lock"


def check_folder(
    out: str | Path, settings: Mapping[str, Any], hashes: Mapping[str, str], *, resume: bool
) -> Path:
    """Refuse, without writing anything, a folder that holds other work.

    `hashes` identifies the inputs by their content, under names such as "the corpus 'code'".
    """
    out = claim_folder(out, resume=resume, create=False)
    if not (out / PLAN_FILE).exists():
        if out.is_dir() and any(not path.name.startswith(".") for path in out.iterdir()):
            raise FileExistsError(
                f"{out} holds files, but no {PLAN_FILE} to resume from. Choose another --out."
            )
        return out
    saved = read_json(out / PLAN_FILE)
    if not isinstance(saved, dict) or not all(
        isinstance(saved.get(key), dict) for key in ("settings", "hashes")
    ):
        raise ValueError(
            f"{out / PLAN_FILE} is not the plan of a study or an analysis. Choose another --out."
        )
    settings = json.loads(json.dumps(settings))
    changes = [
        f"{name} was {value!r} and is now {settings.get(name)!r}"
        for name, value in saved["settings"].items()
        if settings.get(name) != value
    ]
    changes += [
        f"{name} has changed" for name, value in hashes.items() if saved["hashes"].get(name, value) != value
    ]
    # Another release may lay out its partial sums differently, or define a figure anew.
    if saved.get("version", _version()) != _version():
        changes.append(f"hrope-hf was {saved['version']} and is now {_version()}")
    if changes:
        raise ValueError(f"Can't resume {out}: {'; '.join(changes)}. Restore that, or choose another --out.")
    return out


@contextmanager
def working_in(out: Path, settings: Mapping[str, Any], hashes: Mapping[str, str]) -> Iterator[None]:
    """Hold the folder, and record what its work is of. The system frees the lock of a killed process."""
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / _LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FileExistsError(
            f"Another process is working in {out}. Let it finish, or stop it first."
        ) from None
    try:
        check_folder(out, settings, hashes, resume=True)
        write_json(out / PLAN_FILE, {"version": _version(), "settings": settings, "hashes": hashes})
        yield
    finally:
        lock.release()


def finish(results: Results, out: Path) -> None:
    """Write the results, then the report, and print the main figures."""
    results.save(out)
    report = write_report(results, out)
    print(f"\n{summary_text(results)}\n\nReport: {report}", flush=True)


def _version() -> str:
    return package_versions()["hrope-hf"]
