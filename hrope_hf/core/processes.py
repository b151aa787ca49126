"""This process's place among those that `accelerate launch` started."""

import torch
from accelerate import PartialState
from accelerate.utils import get_int_from_env

# accelerate starts processes with torchrun, or on CPUs with MPI.
_SIZE_VARIABLES = ["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"]


def processes(distributed: bool = True) -> tuple[int, int]:
    """This process's index and the number of processes, which is 1 outside `accelerate launch`."""
    if not distributed or get_int_from_env(_SIZE_VARIABLES, 1) < 2:
        return 0, 1
    state = PartialState(cpu=not torch.accelerator.is_available())
    return state.process_index, state.num_processes


def wait_for_everyone() -> None:
    if processes()[1] > 1:
        PartialState().wait_for_everyone()
