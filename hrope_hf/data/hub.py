"""Opening a dataset on the Hugging Face Hub, with messages that allow for a mistyped path."""

import re
from typing import Any

import datasets
import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

HUB_PREFIX = "hf://datasets/"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TIMEOUT_SECONDS = 5


def open_hub_dataset(repo_id: str, config: str | None, streaming: bool) -> Any:
    """A DatasetDict, or an IterableDatasetDict when streaming."""
    if not datasets.config.HF_HUB_OFFLINE:
        _check_exists(repo_id)
    try:
        return datasets.load_dataset(repo_id, config, streaming=streaming)
    except ValueError as error:
        raise ValueError(
            f"Can't load the Hub dataset {repo_id!r}: {error}\nTo choose a config, write the source as "
            f"'{repo_id}:CONFIG'."
        ) from error
    except (OSError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise OSError(
            f"{repo_id!r} is not a local file or folder, and loading it as a Hub dataset failed: {error}"
        ) from error


def _check_exists(repo_id: str) -> None:
    """One request with a short timeout, where `load_dataset` would retry for a long time."""
    prefix = f"{repo_id!r} is not a local file or folder"
    try:
        huggingface_hub.HfApi().dataset_info(repo_id, timeout=_TIMEOUT_SECONDS)
    except GatedRepoError:
        raise PermissionError(
            f"The Hub dataset {repo_id!r} is gated. Accept its terms on its page, then run `hf auth login`."
        ) from None
    except RepositoryNotFoundError:
        raise FileNotFoundError(
            f"{prefix}, and the Hub has no such dataset. Check the spelling, or run `hf auth login` if the "
            "dataset is private."
        ) from None
    except Exception as error:  # the HTTP library's errors share no base with the Hub's
        raise FileNotFoundError(
            f"{prefix}, and the Hub didn't answer for a dataset of that name ({type(error).__name__}). Check "
            "the path and the network, or set HF_HUB_OFFLINE=1 to use a copy downloaded earlier."
        ) from None
