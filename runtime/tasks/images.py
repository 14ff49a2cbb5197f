"""Resizes, crops and normalises an image exactly as transformers' Pillow processors and timm do."""

from typing import Any

import numpy as np
from PIL import Image

from modelpool.runtime.core.errors import InvalidInputError, LoadError
from modelpool.runtime.core.pictures import check_size, example_picture, read_picture
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.tasks.config import TaskConfig, unsupported
from modelpool.runtime.tasks.image_configs import DETECTORS, read_image_config
from modelpool.runtime.tasks.task import Options, Prepared, Preprocessor

_SQUASHED_FROM = 384  # from this size up, ConvNeXt resizes to a square instead of cropping
_YOLOS_PATCH = 16


class ImageProcessor(Preprocessor):
    """Its context is the image's own width and height, once it is upright."""

    stage = "decode image"
    inputs: tuple[TensorSpec, ...] = (TensorSpec("image", "bytes", (-1,)),)

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        if len(forward.required_inputs) != 1 or forward.only_input().dtype != "float32":
            raise LoadError("an image task needs a graph with one float32 input")
        self._input = forward.only_input()
        file, name, options = read_image_config(config)
        self._name, self._longest = name, None
        self._resample = Image.Resampling(options["resample"])
        if name in DETECTORS and isinstance(size := options["size"], dict) and size.get("longest_edge"):
            self._longest, options["size"] = size["longest_edge"], size | {"longest_edge": None}
        is_square = options.get("default_to_square", False)
        self._size = _sides(options["size"], is_square, file) if options["do_resize"] else None
        crops = [_sides(options.get("crop_size"), True, file)] if options.get("do_center_crop") else []
        if name == "ConvNext" and (edge := self._size) is not None:
            if not isinstance(edge, int):
                raise unsupported("for ConvNeXt, a size that is not a shortest edge,", options["size"], file)
            self._size = (edge, edge) if edge >= _SQUASHED_FROM else int(edge / options["crop_pct"])
            crops.insert(0, (edge, edge))
        self._crops = [crop for crop in crops if isinstance(crop, tuple)]
        if self._size is None or self._crops != crops or (isinstance(self._size, int) and not (crops or self._longest)):
            raise LoadError(f"{file} doesn't bring every image to one size, which is not supported")
        # A lookup table: the rescaled and normalised value of each channel's 256 levels.
        levels = np.tile(np.arange(256) * (options["rescale_factor"] if options["do_rescale"] else 1), (3, 1))
        self._levels = levels.astype(np.float32)
        if options["do_normalize"]:
            mean, deviation = (np.array(options[key], np.float32).reshape(-1, 1) for key in ("image_mean", "image_std"))
            self._levels = (self._levels - mean) / deviation
        edges = {"shortest_edge": self._size} | ({"longest_edge": self._longest} if self._longest else {})
        resize = edges if isinstance(self._size, int) else self._size
        crop = crops[-1] if crops else None
        steps = {"processor": name, "resize": resize, "resample": self._resample.name.lower(), "crop": crop}
        scales = {key: options[key] for key in ("image_mean", "image_std") if options["do_normalize"]}
        config.decide("preprocessing", (steps | scales, file))

    def example(self) -> Values:
        return {"image": np.array([example_picture()], object)}

    def __call__(self, row: Values, options: Options) -> Prepared:
        original = read_picture(row["image"][0])
        check_size(size := self._resized(*original.size), "is so thin that resizing it would give")
        if not all(size):
            raise InvalidInputError(f"the image is too thin for the model: {original.width} x {original.height} pixels")
        image = original.resize(size, self._resample)
        for width, height in self._crops:
            spare = image.width - width, image.height - height
            left, top = (round(one / 2) if self._name == "timm" and one > 0 else one // 2 for one in spare)
            image = image.crop((left, top, left + width, top + height))
        channels = [levels.take(band) for levels, band in zip(self._levels, image.split(), strict=True)]
        self._input.check_shape((pixels := np.stack(channels)[None]).shape)
        return Prepared([{self._input.name: pixels}], original.size)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        if not isinstance(self._size, int):
            assert self._size is not None
            return self._size
        short, long, edge = min(width, height), max(width, height), float(self._size)
        if self._longest and long / short * edge > self._longest:
            edge = self._longest * short / long
        stays = short == round(edge) and not (self._name == "Yolos" and width < height)
        sides = (short, long) if stays else (round(edge), int(edge * long / short))
        if self._name == "Yolos":
            sides = sides[0] - sides[0] % _YOLOS_PATCH, sides[1] - sides[1] % _YOLOS_PATCH
        return sides if width <= height else sides[::-1]


def _sides(size: Any, is_square: bool, file: str) -> tuple[int, int] | int:
    """Width and height, or the length of the shorter side. `is_square` says which a bare number means."""
    match size:
        case int():
            return (size, size) if is_square else size
        case [int(height), int(width)]:
            return width, height
        case {"height": int(height), "width": int(width), **rest} if not any(rest.values()):
            return width, height
        case {"shortest_edge": int(edge), **rest} if not any(rest.values()):
            return edge
    raise unsupported("the size", size, file)
