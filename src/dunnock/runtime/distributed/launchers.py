"""What a launcher, such as `mpiexec` or Slurm's `srun`, tells a process about its job."""

from __future__ import annotations

import importlib.util
import os
import warnings

# Slurm's comes last, since an `mpiexec` inside its job may use `srun` to reach each host.
_SIZES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"
_RANKS = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"
_LOCAL_RANKS = (
    *("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"),
    *("PALS_LOCAL_RANKID", "SLURM_LOCALID"),
)


def expect_mpi() -> bool:
    """Whether this process may be one of several that a launcher has prepared for MPI."""
    size, rank = _first(_SIZES), _first(_RANKS)
    if size is None:  # PMIx tells the size only to an MPI library.
        return rank is not None and (rank > 0 or importlib.util.find_spec("mpi4py") is not None)
    if size > 1 and rank is None:
        warnings.warn(
            f"This is one of {size} tasks that were started without MPI, so each trains alone. "
            "To train one model, use `srun --mpi=pmix`.",
            stacklevel=1,
        )
    return size > 1 and rank is not None


def require_alone(library: str) -> None:
    """An MPI library that doesn't know its launcher makes each process a world of its own."""
    size, rank = _first(_SIZES), _first(_RANKS)
    if rank is not None and (size or rank + 1) > 1:
        raise ConnectionError(
            f"This is rank {rank} of a job, but {library} sees no other rank: it isn't the MPI "
            "library of this launcher. Use the library's own mpiexec, or `pip uninstall mpich` "
            "if that package hides the site's library."
        )


def local_rank() -> int:
    """This process's number among those of its job on this host, or else in the whole job."""
    return _first(_LOCAL_RANKS + _RANKS) or 0


def _first(names: tuple[str, ...]) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)
