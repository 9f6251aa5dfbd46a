"""Checks that all ranks run the same model, or their all-reduces would be wrong or never pair up.

Each rank describes itself before the groups are made, and all compare the descriptions. The
scheduler thread runs this at start-up, as does each follower.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._models.files import MODEL_CONFIGS, open_weights, read_json, weight_files, weight_names
from engine._models.loader import Model
from engine._runner.ranks.processes import local_ranks
from media import content_hash

# These settings shape a step, a CUDA graph or a tower's memory.
SHARED_SETTINGS = (
    "tensor_parallel_size",
    "nnodes",
    "quantization",
    "allow_runtime_lora",
    "model_impl",
    "encode_only",
    "language_model_only",
    "enforce_eager",
    "gpu_kernels",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "num_speculative_tokens",
    "kv_cache_dtype",
    "mm_processor_kwargs",
)
# These fields of a config say only where it came from, so they may differ between machines.
_PROVENANCE_FIELDS = ("_name_or_path", "transformers_version")
# These entries of a description are hashes of files, which an error names in these words.
_HASHED_FILES = {"weights": "weights", "configs": "configuration files"}


def describe(
    settings: Settings, rank: int, model: Model, check_stopping: Callable[[], None]
) -> dict[str, Any]:
    """Return this rank's description. `check_stopping` is called before each weight is hashed.

    A machine's ranks read the same files, so only its first one hashes them.
    """
    description = {name: getattr(settings, name) for name in SHARED_SETTINGS}
    description["device"] = model.info.device
    description["dtype"] = model.info.dtype
    description["lora_modules"] = [(each.name, each.content_key) for each in model.adapters]
    if settings.nnodes > 1 and rank == local_ranks(settings).start:
        folder = Path(model.info.folder)
        description["weights"] = _hash_weights(folder, model.subfolder, check_stopping)
        description["configs"] = _hash_configs(folder)
    description["model"] = model.layout
    return description


def _hash_weights(folder: Path, subfolder: str, check_stopping: Callable[[], None]) -> str:
    """Hash every byte of every tensor, however the tensors are spread over files."""
    paths = weight_files(folder)
    if subfolder:
        paths += (folder / subfolder).glob("*.safetensors")
    hashes = {}
    for path in paths:
        names = weight_names(path)
        with open_weights(path) as file:
            for name in names:
                check_stopping()
                hashes[name] = content_hash(file.get_tensor(name))
    return content_hash(sorted(hashes.items()))


def _hash_configs(folder: Path) -> str:
    """Hash the contents of the model's configuration files, apart from their provenance."""
    configs = [read_json(folder / name) for name in MODEL_CONFIGS]
    for config in configs:
        for field in _PROVENANCE_FIELDS:
            config.pop(field, None)
    return content_hash(configs)


def check_agreement(descriptions: Sequence[Mapping[str, Any]]) -> None:
    """Raise a `StartupError` for the first thing in which a rank differs from rank 0."""
    leader, *followers = descriptions
    for name, value in leader.items():
        for rank, follower in enumerate(followers, start=1):
            # Only the first rank of each machine has the hashes of its files.
            if name not in follower or follower[name] == value:
                continue
            if name in _HASHED_FILES:
                raise StartupError(
                    f"model: ranks 0 and {rank} have different {_HASHED_FILES[name]}; "
                    "give every machine the same checkpoint, at the same revision"
                )
            raise StartupError(
                f"{name}: it is {value} on rank 0 and {follower[name]} on rank {rank}; "
                "give every machine the same"
            )
