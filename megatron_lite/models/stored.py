"""A model as a checkpoint describes it."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from megatron_lite.architecture.config import DTYPES
from megatron_lite.architecture.registry import UnknownKindError
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.config import TransformerConfig, validate_model
from megatron_lite.config.settings import all_settings
from megatron_lite.data import Tokenizer, load_tokenizer
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import Layout
from megatron_lite.models.inventory import logical_tensors
from megatron_lite.models.omissions import Omissions, describe_names

TOKENIZER_FOLDER = "tokenizer"


@dataclass
class Metadata:
    """The JSON that a checkpoint records beside its tensors.

    Attributes:
        params_dtype: What the model computes in. Its stored weights may be wider.
        architecture: `TransformerConfig.architecture()`.
        settings: The other settings of the run that wrote it, by flag, for reporting what changed.
        optimizer: Its name, its count of updates, the loss scale's state and any expert loads that
            `global_aux_loss` remembers; None if it was not saved.
        origin: What an imported model brought along for its exports, such as its generation settings.
        run: What holds for all the saves in its folder, and for no run that starts from them: where it branched off,
            and its W&B run.
    """

    architecture: dict[str, Any]
    consumed_samples: int = 0
    params_dtype: str = "float32"
    settings: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] | None = None
    origin: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict, kw_only=True)

    def to_json(self) -> dict[str, Any]:
        values = asdict(self)
        if not self.run:
            del values["run"]
        for setting in all_settings():
            default = list(setting.default) if isinstance(setting.default, tuple) else setting.default
            if setting.details.added and values["architecture"].get(setting.name) == default:
                values["architecture"].pop(setting.name, None)
        return values

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Metadata:
        stored: Any = checkpoint.metadata
        try:
            metadata = cls(**{entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored})
            metadata._check_types()
            model = metadata.model()
            if max(model.num_layers, model.mtp_num_layers or 0, model.num_moe_experts or 0) > len(checkpoint.tensors):
                raise ValueError("it has more layers or experts than tensors")
            validate_model(model, Layout())
        except UnknownKindError as error:
            raise CheckpointError(f"{checkpoint.path} needs a plug-in. {error}") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(
                f"{checkpoint.path} does not describe a model that this release can build ({error}). "
                "Check that megatron_lite wrote it, and that its manifest was not edited."
            ) from None
        if unknown := sorted(stored.keys() - {entry.name for entry in fields(cls)}):
            warnings.warn(
                f"{checkpoint.path} has metadata that this release neither reads nor saves again: "
                f"{describe_names(unknown)}. If a later release wrote it, use that one.",
                stacklevel=1,  # One place, so that a checkpoint that is opened twice is reported once.
            )
        return metadata

    def _check_types(self) -> None:
        if type(self.consumed_samples) is not int or not 0 <= self.consumed_samples < 2**62:
            raise ValueError("its progress is malformed")
        if self.params_dtype not in DTYPES or not isinstance(self.settings, dict) or not isinstance(self.origin, dict):
            raise ValueError("its dtype, settings or origin are malformed")
        if not isinstance(self.run, dict):
            raise ValueError("the record of its run is malformed")
        match self.optimizer:
            case None:
                pass
            case {"name": str(), "state": list(state), "steps": int(steps), "loss_scale": None | [_, _, _] as scale}:
                plain = all(isinstance(name, str) for name in state) and all(
                    type(x) in (int, float) for x in scale or ()
                )
                if not (plain and 0 <= steps < 2**62):
                    raise ValueError("its optimizer's record is malformed")
            case _:
                raise ValueError("its optimizer's record is malformed")
        for setting in all_settings():
            value = self.architecture.get(setting.name, setting.default)
            kinds = (int, float) if setting.item_type is float else (setting.item_type,)
            if setting.details.parse or setting.many:
                items = value if isinstance(value, list | tuple) else [value]
                kinds = kinds if setting.many else (int,)
            else:
                items = [value]
            wrong = any(not isinstance(item, kinds) or (isinstance(item, int) and abs(item) >= 2**40) for item in items)
            if wrong and value != setting.default:
                raise ValueError(f"its {setting.name} is malformed")

    def model(self) -> TransformerConfig:
        model = TransformerConfig()
        model.adopt_architecture(self.architecture)
        return model

    def longest_sequence(self) -> int | None:
        """The model's maximum, or the run's --seq-length where that is more, as it may be without a position table."""
        model = self.model()
        trained = self.settings.get("--seq-length")
        if model.position_embedding_type == "learned_absolute" or type(trained) is not int or not 0 < trained < 2**31:
            return model.max_position_embeddings
        return max(model.max_position_embeddings or 0, trained)


def stored_shapes(checkpoint: Checkpoint, config: TransformerConfig) -> dict[str, tuple[int, ...]]:
    """Of the model that the checkpoint describes. Raises unless it holds each, before any is allocated."""
    try:
        shapes = {part.name: part.shape for part in logical_tensors(config)}
    except RuntimeError as error:
        raise CheckpointError(f"{checkpoint.path} describes a model too large to exist. Was it edited?") from error
    for name, shape in shapes.items():
        checkpoint.require(name, shape)
    return shapes


def unexpected_tensors(stored: Iterable[str], expected: Container[str]) -> list[str]:
    """The stored names that a model with the `expected` tensors has no place for, sorted.

    Optimizer state, `optimizer.STATE.WEIGHT`, goes where its weight goes, so it is listed only if that is absent.
    """
    names = set(stored)

    def follows_a_weight(name: str) -> bool:
        return name.startswith("optimizer.") and name.count(".") > 1 and name.split(".", 2)[2] in names

    return sorted(name for name in names if name not in expected and not follows_a_weight(name))


def account_for_tensors(checkpoint: Checkpoint, expected: Container[str], leave_out: Sequence[str] = ()) -> None:
    """Refuse stored tensors that are not `expected`, but for those that match a glob of `leave_out`: warn of these."""

    def refusal(names: list[str]) -> str:
        if all(name.startswith("head.") for name in names):
            meaning = "They are a custom head, and only the language model can be used here."
        else:
            meaning = "If it was trained with them, it computes something else without them."
        return f"{checkpoint.path} holds tensors that its model has no place for: {describe_names(names)}. {meaning}"

    omissions = Omissions(leave_out)
    omissions.allow(unexpected_tensors(checkpoint.tensors, expected), refusal)
    omissions.report()


def stored_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    return load_tokenizer(checkpoint.local_extras() / TOKENIZER_FOLDER)
