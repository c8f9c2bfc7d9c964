"""A network together with the settings that it must be run with."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

import torch
from torch import Tensor

from diffbuf.models.bc_ncsnpp import BCNCSNpp, BCSettings
from diffbuf.models.ncsnpp import ATTENTION_LEVEL, NCSNpp, NCSNppSettings
from diffbuf.runtime.config import ModelConfig
from diffbuf.runtime.model_file import FORMAT_VERSION, read_config

Architecture = BCNCSNpp | NCSNpp


@dataclass(frozen=True)
class Checkpoint:
    network: Architecture
    config: ModelConfig

    def __post_init__(self) -> None:
        settings, config = self.network.settings, self.config
        bins = config.front_end.bins
        if config.call_frames % settings.frame_multiple:
            raise ValueError(
                f"This network needs a multiple of {settings.frame_multiple} frames a call (K), "
                f"not {config.call_frames}."
            )
        if bins % settings.bin_multiple:
            raise ValueError(
                f"This network needs a multiple of {settings.bin_multiple} frequency bins, "
                f"but n_fft {config.front_end.n_fft} gives {bins}."
            )
        if config.carried and not (
            isinstance(settings, BCSettings) and settings.causal and settings.cumulative_norm
        ):
            raise ValueError(
                "Only a causal BC-NCSN++ with cumulative norms can carry state. Give it a window (K)."
            )
        # Attention belongs to the level with 16 bins, and NCSNpp takes that to be the fifth.
        if (
            isinstance(settings, NCSNppSettings)
            and len(settings.multipliers) > ATTENTION_LEVEL
            and bins != 256
        ):
            raise ValueError(f"An NCSN++ with five or more levels needs 256 bins (n_fft 510), not {bins}.")

    @classmethod
    def from_weights(
        cls, settings: BCSettings | NCSNppSettings, weights: Mapping[str, Tensor], config: ModelConfig
    ) -> Self:
        """Build the network, after checking that ``weights`` are exactly its tensors."""
        with torch.device("meta"):  # a wrong setting must not allocate gigabytes before it is caught
            network = BCNCSNpp(settings) if isinstance(settings, BCSettings) else NCSNpp(settings)
        expected = network.state_dict()
        for name, like in expected.items():
            if name not in weights:
                raise ValueError(f"The tensor {name} is missing.")
            if weights[name].shape != like.shape:
                raise ValueError(
                    f"The tensor {name} has shape {tuple(weights[name].shape)}, "
                    f"but the stored settings give {tuple(like.shape)}."
                )
            if not weights[name].isfinite().all():
                raise ValueError(f"The tensor {name} holds NaN or infinity: training diverged.")
        if unknown := [name for name in weights if name not in expected]:
            raise ValueError(
                f"The tensor {unknown[0]} has no place in the network that the settings describe."
            )
        network.load_state_dict({name: weights[name].float().clone() for name in expected}, assign=True)
        return cls(network.eval(), config)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], weights: Mapping[str, Tensor]) -> Self:
        config = read_config(metadata)
        values = json.loads(metadata["diffbuf.network"])
        kind = {"bc_ncsnpp": BCSettings, "ncsnpp": NCSNppSettings}[values.pop("name")]
        return cls.from_weights(
            kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}),
            weights,
            config,
        )

    def metadata(self) -> dict[str, str]:
        """The settings as checkpoints and model files store them."""
        name = "bc_ncsnpp" if isinstance(self.network, BCNCSNpp) else "ncsnpp"
        return {
            "diffbuf.format": str(FORMAT_VERSION),
            "diffbuf.config": self.config.to_json(),
            "diffbuf.network": json.dumps({"name": name, **asdict(self.network.settings)}),
        }
