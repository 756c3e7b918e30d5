"""Images and videos under a split. A rank encodes only those pictures that have a token in its shard."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ._forwards import Forward, wrapped
from ._ngrams import has_ngrams

# The keywords of the patches and of their grids, and the configuration's name for the token that stands in for them.
_KINDS = (
    ("pixel_values", "image_grid_thw", "image_token_id"),
    ("pixel_values_videos", "video_grid_thw", "video_token_id"),
)
PATCHES, GRIDS = ([kind[index] for kind in _KINDS] for index in (0, 1))


def vision_models(model: nn.Module) -> list[Any]:
    """The modules that join a vision tower and a decoder as Qwen3.5 does."""
    return [each for each in model.modules() if "visual" in each._modules and hasattr(each, "get_rope_index")]


class Pictures:
    """A batch's images, and then the frames of its videos. The tower encodes each without regard to the others."""

    def __init__(self, op: str, model: nn.Module, batch: Mapping[str, Any]) -> None:
        self._op, self._batch, owners = op, batch, vision_models(model)
        given = [kind for kind in _KINDS if batch.get(kind[0]) is not None]
        if not owners:
            raise ValueError(f"{op}: batch must hold only text without a vision tower like Qwen's, got {given[0][0]}")
        self._owner, self._patches, grids = owners[0], list[Tensor](), []
        self._merged = self._owner.config.vision_config.spatial_merge_size**2
        self.rows = torch.full_like(batch["input_ids"], -1)  # Which of the tower's outputs a token gets.
        outputs = 0
        for patches, grid, token in given:
            frames = self._frames(patches, grid)
            sizes, places = frames.prod(1), batch["input_ids"] == getattr(self._owner.config, token)
            count = int(sizes.sum()) // self._merged
            if places.sum() != count:
                raise ValueError(f"{op}: input_ids must have {count} tokens for {patches}, got {int(places.sum())}")
            self.rows[places] = torch.arange(outputs, outputs + count, device=places.device, dtype=self.rows.dtype)
            self._patches += batch[patches].split(sizes.tolist())
            grids.append(frames)
            outputs += count
        self._grids = torch.cat(grids)

    def _frames(self, patches: str, name: str) -> Tensor:
        """[pictures, 3] on the host, each with one frame."""
        grid = self._batch.get(name)
        if not isinstance(grid, Tensor) or grid.shape[1:] != (3,) or grid.prod(1).sum() != len(self._batch[patches]):
            raise ValueError(f"{self._op}: {name} must be [N, 3] and count the rows of {patches}, got {grid}")
        frames = grid.cpu().repeat_interleave(grid[:, 0].cpu(), 0)
        frames[:, 0] = 1
        return frames

    def positions(self) -> Tensor:
        """[3, B, T], on the rotary axes."""
        if self._batch.get("mm_token_type_ids") is None:
            raise ValueError(f"{self._op}: images must come with mm_token_type_ids or position_ids, got neither")
        names = "input_ids", "mm_token_type_ids", "attention_mask", *GRIDS
        positions: Tensor = self._owner.get_rope_index(**{name: self._batch.get(name) for name in names})[0]
        return positions

    def seen_by(self, rows: Tensor) -> dict[str, Tensor]:
        """The keywords for some of the tokens, given their entries of `self.rows`."""
        device, rows = rows.device, rows.cpu()
        sizes = self._grids.prod(1) // self._merged
        pictures = torch.searchsorted(sizes.cumsum(0), rows.long(), right=True)
        seen = torch.zeros_like(sizes, dtype=torch.bool).index_fill(0, pictures[rows >= 0], True)
        if not seen.any():  # DDP and FSDP need every rank to run the tower.
            seen[sizes.argmin()] = True
        skipped = sizes.masked_fill(seen, 0).cumsum(0)
        return {
            "pixel_values": torch.cat([self._patches[index] for index in seen.nonzero()[:, 0].tolist()]).to(device),
            "image_grid_thw": self._grids[seen].to(device),
            "image_rows": torch.where(rows >= 0, rows - skipped[pictures], -1).to(device),
        }


def vision_forward(stock: Forward, names: tuple[str, ...], model: Any, /, *given: Any, **arguments: Any) -> Any:
    """The stock forward wants a token for each of the tower's outputs, but a shard may end within a picture."""
    rows = arguments.pop("image_rows", None)
    if rows is None:
        return stock(*given, **arguments)
    arguments.update(zip(names, given, strict=False))
    encoded = model.get_image_features(arguments.pop("pixel_values"), arguments.pop("image_grid_thw"), return_dict=True)

    def embed(embedding: Forward, input_ids: Tensor) -> Tensor:
        text = embedding(input_ids)
        features, own = torch.cat(encoded.pooler_output).to(text), rows.to(text.device)
        return torch.where(own[..., None] >= 0, features[own], text)

    if has_ngrams(model.language_model):  # They need the ids too.
        with wrapped(model.get_input_embeddings(), embed):
            return stock(**arguments)
    embedded = embed(model.get_input_embeddings(), arguments.pop("input_ids"))
    return stock(**arguments | {"inputs_embeds": embedded})
