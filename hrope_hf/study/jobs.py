"""One run of a study: in this process, or in a worker process with a device of its own."""

import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from hrope_hf.analysis import Results, Run, load_results
from hrope_hf.core.safe_writes import read_json
from hrope_hf.training import TrainConfig, train
from hrope_hf.training.run import RECORD_FILE

from .measurement import measure, measure_steps
from .plan import Job

ANALYSIS_FOLDER = "analysis"
_USER_ERROR = 3  # a worker's exit status, when its log ends with the message
_POLL_SECONDS = 0.2


def is_finished(job: Job) -> bool:
    return Path(job.training.out, ANALYSIS_FOLDER, "results.json").exists()


def run_job(job: Job, held_out: Any) -> None:
    """Train and measure, skipping whatever an earlier attempt finished."""
    checkpoint = Path(job.training.out)
    if not (checkpoint / RECORD_FILE).exists():
        train(job.training)
    run = _blank_run(job)
    if job.training.save_steps:
        measure_steps(checkpoint, held_out, checkpoint / ANALYSIS_FOLDER, run, _keywords(job, run))
    # Last, since these results mark the whole job as finished.
    measure(checkpoint, held_out, checkpoint / ANALYSIS_FOLDER, run, _keywords(job, run))


def collect(job: Job) -> Results:
    """A finished job's results, with those of its earlier checkpoints."""
    folder = Path(job.training.out, ANALYSIS_FOLDER)
    results = load_results(folder)
    steps = [run for path in folder.glob("step-*") for run in load_results(path).runs]
    results.runs += sorted(steps, key=lambda run: run.step or 0)
    return results


def _blank_run(job: Job) -> Run:
    record = read_json(Path(job.training.out, RECORD_FILE))
    return Run(corpus=job.corpus, model=job.model, seed=job.training.seed, training=record)


def _keywords(job: Job, run: Run) -> dict[str, Any]:
    assert run.training is not None
    return {**job.analysis, "rules": run.training["rules"]}


def worker_environments(workers: int | None) -> list[dict[str, str]]:
    """What sets each worker's environment apart: a GPU each, in turn, or else one CPU thread each."""
    gpus = torch.cuda.device_count()
    if not gpus:
        return [dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), "1")] * (
            workers or 1
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = [name.strip() for name in visible.split(",")] if visible else list(map(str, range(gpus)))
    return [{"CUDA_VISIBLE_DEVICES": devices[index % gpus]} for index in range(workers or gpus)]


def can_send(job: Job) -> bool:
    """Whether a worker could be given the job, which rules out a Dataset or a tokenizer in memory."""
    try:
        _encode(job)
    except TypeError:
        return False
    return True


def run_in_workers(jobs: Sequence[Job], environments: Sequence[dict[str, str]], logs: Path) -> None:
    """Give each job a fresh process on the next free device. After a failure, the runs under way finish."""
    logs.mkdir(exist_ok=True)
    waiting, free = list(jobs), list(environments)
    running: dict[subprocess.Popen[bytes], tuple[Job, dict[str, str], Path]] = {}
    failure: Exception | None = None
    try:
        while running or waiting:
            while waiting and free:
                job, environment = waiting.pop(0), free.pop(0)
                log = logs / f"{job.name.replace('/', '.')}.log"
                running[_start(job, environment, log)] = job, environment, log
                print(f"Started {job.name}; its progress is in {log}", flush=True)
            time.sleep(_POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                job, environment, log = running.pop(process)
                _stop(process)
                free.append(environment)
                print(f"{'Failed' if process.returncode else 'Finished'} {job.name}", flush=True)
                if process.returncode:
                    failure = failure or _failure(job, process.returncode, log)
                    waiting.clear()
    finally:
        for process in running:
            _stop(process)
    if failure:
        raise failure


def _encode(job: Job) -> bytes:
    training = {item.name: getattr(job.training, item.name) for item in dataclasses.fields(job.training)}
    return json.dumps({**vars(job), "training": training}, default=os.fspath).encode() + b"\n"


def _start(job: Job, environment: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    # A fresh interpreter: a fork can't use CUDA, and multiprocessing would run the caller's script again.
    command = [sys.executable, "-P", "-u", "-m", __name__]
    paths = os.pathsep.join(sys.path)
    with log.open("ab") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            env={**os.environ, "PYTHONPATH": paths, "PYTHONIOENCODING": "utf-8", **environment},
        )
    assert process.stdin is not None
    process.stdin.write(_encode(job))
    process.stdin.flush()
    return process


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def _failure(job: Job, status: int, log: Path) -> Exception:
    if status == _USER_ERROR:
        return ValueError(f"{job.name}: {log.read_text('utf-8', 'replace').splitlines()[-1]}")
    cause = f"was stopped by signal {-status}, perhaps for lack of memory" if status < 0 else "failed"
    return ChildProcessError(f"The run {job.name} {cause}. See {log}, and then pass --resume.")


def _work() -> None:
    """A worker's whole life: one job, read from its standard input."""
    fields = json.loads(sys.stdin.buffer.readline())
    job = Job(**{**fields, "training": TrainConfig(**fields["training"])})

    def leave_with_the_study() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the study's end of the pipe closes, however it died
        os._exit(1)

    threading.Thread(target=leave_with_the_study, daemon=True).start()
    try:
        run_job(job, job.training.read_held_out())
    except (ValueError, OSError) as error:
        print("\n" + " ".join(str(error).split()))
        sys.exit(_USER_ERROR)


if __name__ == "__main__":
    _work()
