"""Opening a dataset on the Hugging Face Hub, with messages that allow for a mistyped path."""

import re
from pathlib import Path

import datasets
import huggingface_hub
from huggingface_hub.errors import RevisionResolutionError

HUB_PREFIX = "hf://datasets/"
HUB_ID = re.compile(r"(?P<repo_id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")


def open_hub_dataset(
    repo_id: str, revision: str | None, config: str | None, streaming: bool
) -> datasets.DatasetDict | datasets.IterableDatasetDict:
    """The dataset's splits. Where the Hub doesn't answer, `datasets` gives the copy in its cache."""
    try:
        splits = datasets.load_dataset(repo_id, config, revision=revision, streaming=streaming)
    except ValueError as error:
        raise ValueError(
            f"Can't load the Hub dataset {repo_id!r}: {error}\n"
            f"To choose a config, write the source as '{repo_id}:CONFIG'."
        ) from error
    except Exception as error:  # the HTTP library's errors share no base with those of `datasets`
        raise FileNotFoundError(
            f"{repo_id!r} is not a local file or folder, and loading it as a Hub dataset failed: {error}\n"
            "Check the spelling and the network, or run `hf auth login` if it is private or gated."
        ) from error
    if revision is not None and isinstance(splits, datasets.DatasetDict):
        _check_revision(splits, repo_id, revision)
    return splits


def _check_revision(splits: datasets.DatasetDict, repo_id: str, revision: str) -> None:
    """The cache's copy is the latest one, whatever revision was asked for. Its folder names its commit."""
    try:
        commit = huggingface_hub.resolve_revision(
            repo_id, repo_type="dataset", revision=revision, local_files_only=True
        ).resolved
    except RevisionResolutionError:  # it was never downloaded
        commit = revision
    folders = {Path(file["filename"]).parent.name for files in splits.cache_files.values() for file in files}
    if folders - {commit}:
        raise FileNotFoundError(
            f"The Hub didn't answer, and the latest cached copy of {repo_id!r} is of the commit "
            f"{min(folders)}, not of {revision!r}. Try again when the Hub can be reached."
        )
