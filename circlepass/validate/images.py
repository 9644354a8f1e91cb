"""Images as samples, and how samples are normalised."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlepass.errors import UsageError
from circlepass.ir import UNKNOWN, Array, TensorType

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels


class Normalisation(NamedTuple):
    """(x - mean) / std, with one number each or one for each channel."""

    mean: Array
    std: Array

    @staticmethod
    def of(mean: Any, std: Any) -> Normalisation | None:
        if mean is None and std is None:
            return None
        try:
            given = (0 if mean is None else mean, 1 if std is None else std)
            both = np.broadcast_arrays(*(np.array(each, np.float32).ravel() for each in given))
        except (ValueError, TypeError):
            raise UsageError(
                "--mean and --std take one number each, or one for each channel"
            ) from None
        if not (np.isfinite(both).all() and both[1].all() and both[1].size):
            raise UsageError("--mean and --std must be finite, and --std not 0")
        return Normalisation(*both)

    def applied(self, array: Array, tensor: TensorType) -> Array:
        """The channels are the input's last axis, or else its second."""
        axes = [-1, 1 - tensor.rank] if tensor.rank > 2 else [-1] * bool(tensor.rank)
        fitting = (a for a in axes if -a <= array.ndim and array.shape[a] == len(self.mean))
        axis = next(fitting, None) if len(self.mean) > 1 else -1
        if axis is None or array.dtype.kind not in "iuf":
            raise ValueError(f"--mean and --std have {len(self.mean)} channels, and it has not")
        mean, std = (each.reshape(-1, *[1] * (-1 - axis)) for each in self)
        return np.asarray((array - mean) / std, np.float32).reshape(array.shape)


def from_image(path: Path, tensor: TensorType) -> Array:
    """Pixels of 0 to 255: upright, scaled to cover the input, and cut to it about the centre."""
    from PIL import Image, ImageOps

    shape = tensor.shape[
        tensor.rank == 4 or (tensor.rank == 3 and tensor.shape[0] in (1, UNKNOWN)) :
    ]
    is_last = len(shape) == 3 and shape[2] in _MODES
    if len(shape) != 2 and not (is_last or (len(shape) == 3 and shape[0] in _MODES)):
        raise ValueError(f"an image cannot feed an input of {tensor}")
    height, width = shape[:2] if is_last else shape[-2:]
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # of 16 bits, which `convert` would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert(_MODES[1 if len(shape) == 2 else shape[2 * is_last]])
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"it is no image that can be read: {error}") from None
    size = (
        image.width if width == UNKNOWN else width,
        image.height if height == UNKNOWN else height,
    )
    pixels = np.atleast_3d(np.asarray(ImageOps.fit(image, size, Image.Resampling.BILINEAR)))
    return pixels if is_last else pixels.transpose(2, 0, 1)[0 if len(shape) == 2 else ...]
