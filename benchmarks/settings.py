"""Who competes, and what one run of the benchmarks has been asked to do."""

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OURS = "ckptds"
PEERS = {"tf.data": "tensorflow", "Grain": "grain", "torchdata": "torchdata", "datasets": "datasets"}
"""Each peer's name, and the module that it needs."""
NAMES = (OURS, *PEERS)
"""The columns of most tables."""
ALL_PEERS = {**PEERS, "Zephon": "zephon"}


@dataclass(frozen=True)
class Settings:
    folder: Path
    """An empty folder for data and caches."""
    scale: float
    pairs: int
    peers: tuple[str, ...]
    tokenizer: Path | None = None

    def scaled(self, size: int, least: int = 1) -> int:
        return max(least, round(size * self.scale))

    def absence(self, name: str) -> str | None:
        """Why a library does not compete in this run, or None if it does."""
        if name == OURS:
            return None
        if name not in self.peers:
            return "left out"
        return None if importlib.util.find_spec(ALL_PEERS[name]) else "not installed"


def hush_peers(folder: Path) -> None:
    """Keep the peers offline, quiet and out of the home folder. They read these variables when first imported."""
    os.environ.update(
        HF_HUB_OFFLINE="1",
        HF_DATASETS_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_DATASETS_DISABLE_PROGRESS_BARS="1",
        DATASETS_VERBOSITY="error",
        HF_HOME=str(folder / "huggingface"),
        HF_DATASETS_CACHE=str(folder / "huggingface" / "datasets"),
        KERAS_HOME=str(folder / "keras"),
        MPLCONFIGDIR=str(folder / "matplotlib"),
        TF_CPP_MIN_LOG_LEVEL="3",
        TF_ENABLE_ONEDNN_OPTS="0",
        CUDA_VISIBLE_DEVICES="",
    )
