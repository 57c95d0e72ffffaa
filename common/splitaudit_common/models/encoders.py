"""Cuts the text and sound models of transformers in two, and gives a head to those that have none.

Their code branches on the data, so it cannot be traced. Each half is instead a view of the library's own
model, with the other half's layers taken out. The state keeps the library's keys.
"""

import copy
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from splitaudit_common.errors import InputError
from splitaudit_common.models.devices import device_of
from splitaudit_common.models.outputs import scores_of
from splitaudit_common.models.pair import TwoModules
from splitaudit_common.sequences import sound, text
from splitaudit_common.sequences.content import Array, padded, unpadded

RANDOM_FEATURES = 2048
MOST_TOKENS, MOST_SECONDS = 512, 60  # A model is given the start of a longer text or clip.
FEWEST_VALUES = 800  # A shorter clip is filled up with silence, since it would not give one frame.
Prepare = Callable[[Tensor], list[dict[str, Tensor]]]  # It gives the library's arguments for each sample.


class WithHead(nn.Module):
    """Classifies by the mean of an encoder's outputs.

    The head also reads random projections of that mean, through a ReLU, as in RanPAC (arXiv:2307.02251).
    So a solved head can draw curved boundaries.
    """

    spread: Tensor

    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__()
        width = encoder.config.hidden_size
        signs = np.random.RandomState(0).choice([-1.0, 1.0], (width, RANDOM_FEATURES))
        self.encoder, self.head = encoder, nn.Linear(RANDOM_FEATURES + width, classes)
        self.register_buffer("spread", torch.from_numpy(signs).float(), persistent=False)

    @property
    def base_model(self) -> Any:
        return self.encoder

    def forward(self, **inputs: Tensor) -> Tensor:
        hidden = self.encoder(**inputs).last_hidden_state
        mask = inputs.get("attention_mask", hidden.new_ones(hidden.shape[:2]))
        mean = nn.functional.normalize((hidden * mask[:, :, None]).sum(1))
        return self.head(torch.cat([(mean @ self.spread).relu(), 8 * mean], 1))  # type: ignore[no-any-return]


def _path_of(part: nn.Module, model: nn.Module) -> str:
    return str(next(name for name, layer in model.named_modules() if layer is part))


def _replacing(module: nn.Module, path: str, new: nn.Module | None) -> nn.Module:
    """Returns a view of `module` in which one layer is another. It shares all the rest."""
    (name, _, rest), view = path.partition("."), copy.copy(module)
    view._modules = module._modules | {
        name: _replacing(module.get_submodule(name), rest, new) if rest else new
    }
    return view


def _on(model: nn.Module, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to(device_of(model)) for name, tensor in inputs.items()}


class _Part(nn.Module):
    """Runs some of a model's layers by a function of them."""

    def __init__(self, layers: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.layers, self._run = layers, run

    def forward(self, *inputs: Tensor) -> Any:
        return self._run(self.layers, *inputs)


class _AlreadyEmbedded(nn.Module):
    def forward(self, *arguments: Any, inputs_embeds: Tensor | None = None, **_: Any) -> Tensor:
        return arguments[1] if inputs_embeds is None else inputs_embeds


class SequenceModel(TwoModules):
    """Takes a batch of raw content. Its `forward` is the library's, with which the halves are compared."""

    def __init__(
        self, whole: nn.Module, halves: tuple[_Part, _Part], prepare: Prepare, example: Callable[[int], Array]
    ) -> None:
        super().__init__({"edge": halves[0], "server": halves[1]})
        self._modules = dict(whole._modules)
        self._buffers, self._non_persistent_buffers_set = whole._buffers, whole._non_persistent_buffers_set
        self._whole, self._prepare, self._example = [whole], prepare, example

    @property
    def has_a_new_head(self) -> bool:
        return isinstance(self._whole[0], WithHead)

    def example(self, samples: int) -> Tensor:
        return torch.from_numpy(padded(map(self._example, range(samples))))

    def forward(self, inputs: Any) -> Any:
        [whole] = self._whole
        whole.training = self.training
        return torch.cat([scores_of(whole(**_on(whole, call))) for call in self._prepare(inputs)])


def _blocks_of(base: Any) -> str:
    """Returns the path of an encoder's list of blocks, if it has no weights that they all share."""
    lists = [name for name, layer in base.named_modules() if isinstance(layer, nn.ModuleList)]
    if not (lists and hasattr(base, "embeddings") and len(base.get_submodule(lists[0])) > 1):
        return ""
    own = ("embeddings.", "pooler.", f"{lists[0]}.")
    return lists[0] if all(name.startswith(own) for name, _ in base.named_parameters()) else ""


def of_text(whole: Any, tokeniser: Any) -> SequenceModel:
    """The edge gets the first third of the blocks, or only the embeddings if the blocks share weights."""
    base, lock = whole.base_model, threading.Lock()
    most_tokens = min(
        tokeniser.model_max_length, getattr(base.config, "max_position_embeddings", MOST_TOKENS), MOST_TOKENS
    )

    def prepare(inputs: Tensor) -> list[dict[str, Tensor]]:
        texts = [*map(text.text_in, unpadded(inputs.cpu().numpy()))]
        with lock:  # A fast tokeniser fails if two threads use it at once.
            tokens = tokeniser(texts, truncation=True, max_length=most_tokens)["input_ids"]
        return [{"input_ids": torch.tensor([ids or [tokeniser.pad_token_id]])} for ids in tokens]

    is_an_encoder = hasattr(base, "embeddings")
    stem = base.embeddings if is_an_encoder else base.get_input_embeddings()
    front, back = stem, _replacing(whole, _path_of(stem, whole), _AlreadyEmbedded())
    if path := _blocks_of(base):
        blocks = base.get_submodule(path)
        count = max(1, len(blocks) // 3)
        front = _replacing(_replacing(base, path, blocks[:count]), "pooler", None)
        back = _replacing(back, _path_of(blocks, whole), blocks[count:])

    def on_the_edge(layers: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
        rows = [_on(layers, call)["input_ids"][0] for call in prepare(inputs)]
        ids = pad_sequence(rows, batch_first=True, padding_value=tokeniser.pad_token_id)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        return layers(input_ids=ids, attention_mask=mask).last_hidden_state if path else layers(ids), mask

    def on_the_server(layers: nn.Module, hidden: Tensor, mask: Tensor) -> Any:
        if is_an_encoder:
            return scores_of(layers(inputs_embeds=hidden, attention_mask=mask))
        # A decoder classifies by the last token, which it cannot tell from padding once that is embedded.
        texts = (row[None, : int(own.sum())] for row, own in zip(hidden, mask, strict=True))
        return torch.cat([scores_of(layers(inputs_embeds=row)) for row in texts])

    return SequenceModel(
        whole, (_Part(front, on_the_edge), _Part(back, on_the_server)), prepare, text.example
    )


def of_sound(whole: Any, extractor: Any) -> SequenceModel:
    """The edge gets the convolutions. Each clip is run alone, since padding would change its scores."""
    if not hasattr(whole.base_model, "feature_extractor"):
        raise InputError(
            f"{whole.base_model.config.model_type} reads spectrograms. Of sound models, only those that read "
            "the waveform can be cut: wav2vec 2.0, HuBERT, WavLM and their kin."
        )
    stem, rate = whole.base_model.feature_extractor, extractor.sampling_rate

    def prepare(inputs: Tensor) -> list[dict[str, Tensor]]:
        clips = (sound.at_rate(row, rate)[: MOST_SECONDS * rate] for row in unpadded(inputs.cpu().numpy()))
        filled = (np.pad(clip, (0, max(0, FEWEST_VALUES - len(clip)))) for clip in clips)
        return [
            {"input_values": extractor(clip, sampling_rate=rate, return_tensors="pt")["input_values"]}
            for clip in filled
        ]

    def on_the_edge(layers: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
        frames = [layers(**_on(layers, call))[0].T for call in prepare(inputs)]
        masks = [clip.new_ones(len(clip), dtype=torch.long) for clip in frames]
        return pad_sequence(frames, batch_first=True), pad_sequence(masks, batch_first=True)

    def on_the_server(layers: nn.Module, frames: Tensor, masks: Tensor) -> Tensor:
        clips = (clip[: int(mask.sum())].T[None] for clip, mask in zip(frames, masks, strict=True))
        return torch.cat([scores_of(layers(input_values=clip)) for clip in clips])

    back = _replacing(whole, _path_of(stem, whole), nn.Identity())
    return SequenceModel(
        whole, (_Part(stem, on_the_edge), _Part(back, on_the_server)), prepare, sound.example
    )
