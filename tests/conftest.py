import os

import pytest
import torch
from datasets import Dataset
from support import prose

from hrope_hf import HRopeTokenizer
from hrope_hf.training.starting_point import train_bpe

# The models are tiny, and pytest-xdist already uses the cores.
torch.set_num_threads(1)
# On CUDA, loading any model would otherwise fetch kernels from the Hub.
os.environ.setdefault("USE_HUB_KERNELS", "0")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def documents():
    return [prose(seed) for seed in range(40)]


@pytest.fixture(scope="session")
def tokenizer(documents):
    """A byte-level BPE under the prose rules. Shared: copy it before changing it."""
    return HRopeTokenizer.wrap(train_bpe(Dataset.from_dict({"text": documents}), 330))
