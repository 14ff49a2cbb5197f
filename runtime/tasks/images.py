"""Resizes, crops and normalises an image exactly as transformers' Pillow processors do."""

from typing import Any

import numpy as np
from PIL import Image

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.core.pictures import check_size, example_picture, read_picture
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.sources.pretrained import IMAGE_CONFIG, PROCESSOR_CONFIG
from modelpool.runtime.tasks.config import TaskConfig, unsupported
from modelpool.runtime.tasks.task import Options, Preprocessor

_BILINEAR, _BICUBIC = 2, 3
_SQUARE = {"height": 224, "width": 224}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_CROPPED = {"do_center_crop": True, "crop_size": _SQUARE}
_COMMON_DEFAULTS = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
# What each processor's class assumes where the file is silent.
PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": _SQUARE, "resample": _BILINEAR, **_HALVES},
    "DeiT": {"size": {"height": 256, "width": 256}, "resample": _BICUBIC, **_CROPPED, **_HALVES},
    "ConvNext": {"size": {"shortest_edge": 384}, "resample": _BICUBIC, "crop_pct": 224 / 256, **_HALVES},
    "Bit": {"size": {"shortest_edge": 224}, "resample": _BICUBIC, **_CROPPED, **_CLIP},
    "CLIP": {"size": {"shortest_edge": 224}, "resample": _BICUBIC, **_CROPPED, **_CLIP},
    "MobileNetV1": {"size": {"shortest_edge": 256}, "resample": _BILINEAR, **_CROPPED, **_HALVES},
    "MobileNetV2": {"size": {"shortest_edge": 256}, "resample": _BILINEAR, **_CROPPED, **_HALVES},
}
_BY_MODEL_TYPE = {"swin": "ViT", "resnet": "ConvNext", "regnet": "ConvNext", "convnextv2": "ConvNext", "dinov2": "Bit"}
_BY_MODEL_TYPE |= {name.lower().replace("netv", "net_v"): name for name in PROCESSORS}
_KNOWN_SWITCHES = {"do_resize", "do_rescale", "do_normalize", "do_center_crop", "do_convert_rgb"}
_SQUASHED_FROM = 384  # from this size up, ConvNeXt resizes to a square instead of cropping


class ImageProcessor(Preprocessor):
    stage = "decode image"
    inputs = (TensorSpec("image", "bytes", (-1,)),)

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        if len(forward.required_inputs) != 1 or forward.only_input().dtype != "float32":
            raise LoadError("an image task needs a graph with one float32 input")
        self._input = forward.only_input()
        file, name, options = _read_config(config)
        self._resample = Image.Resampling(options["resample"])
        is_square = options.get("default_to_square", "height" in PROCESSORS[name]["size"])
        self._size = _sides(options["size"], is_square, file) if options["do_resize"] else None
        crops = [_sides(options.get("crop_size"), True, file)] if options.get("do_center_crop") else []
        if name == "ConvNext" and (edge := self._size) is not None:
            if not isinstance(edge, int):
                raise unsupported("for ConvNeXt, a size that is not a shortest edge,", options["size"], file)
            self._size = (edge, edge) if edge >= _SQUASHED_FROM else int(edge / options["crop_pct"])
            crops.insert(0, (edge, edge))
        self._crops = [crop for crop in crops if isinstance(crop, tuple)]
        if self._size is None or self._crops != crops or (isinstance(self._size, int) and not crops):
            raise LoadError(f"{file} doesn't bring every image to one size, which is not supported")
        # A lookup table: the rescaled and normalised value of each channel's 256 levels.
        levels = np.tile(np.arange(256) * (options["rescale_factor"] if options["do_rescale"] else 1), (3, 1))
        self._levels = levels.astype(np.float32)
        if options["do_normalize"]:
            mean, deviation = (np.array(options[key], np.float32).reshape(-1, 1) for key in ("image_mean", "image_std"))
            self._levels = (self._levels - mean) / deviation
        resize = {"shortest_edge": self._size} if isinstance(self._size, int) else self._size
        crop = crops[-1] if crops else None
        steps = {"processor": name, "resize": resize, "resample": self._resample.name.lower(), "crop": crop}
        scales = {key: options[key] for key in ("image_mean", "image_std") if options["do_normalize"]}
        config.decide("preprocessing", (steps | scales, file))

    def example(self) -> Values:
        return {"image": np.array([example_picture()], object)}

    def __call__(self, row: Values, options: Options) -> Values:
        image = read_picture(row["image"][0])
        if isinstance(size := self._size, int):
            longer = int(size * max(image.size) / min(image.size))
            size = (size, longer) if image.width <= image.height else (longer, size)
        assert size is not None
        check_size(size, "is so thin that resizing it would give")
        image = image.resize(size, self._resample)
        for width, height in self._crops:
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        channels = [levels.take(band) for levels, band in zip(self._levels, image.split(), strict=True)]
        self._input.check_shape((pixels := np.stack(channels)[None]).shape)
        return {self._input.name: pixels}


def _read_config(config: TaskConfig) -> tuple[str, str, dict[str, Any]]:
    """The file, the processor's name and its settings. As in transformers, a null replaces the class's default."""
    nested = config.file(PROCESSOR_CONFIG).get("image_processor")
    file, given = (IMAGE_CONFIG, config.file(IMAGE_CONFIG)) if nested is None else (PROCESSOR_CONFIG, nested)
    if not given:
        raise LoadError(f"there is no {IMAGE_CONFIG} to say how an image is prepared")
    if "auto_map" in given:
        raise unsupported("the repository's own code,", given["auto_map"], file)
    kind = str(config.model.get("model_type"))
    stated = given.get("image_processor_type") or given.get("feature_extractor_type")
    stated = stated or config.model.get("image_processor_type") or _BY_MODEL_TYPE.get(kind, kind)
    name = stated.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
    if name not in PROCESSORS:
        raise unsupported("the image processor", stated, file)
    if others := [
        key
        for key, value in given.items()
        if key.startswith(("do_", "use_square")) and value and key not in _KNOWN_SWITCHES
    ]:
        raise unsupported("the step", others[0], file)
    return file, name, _COMMON_DEFAULTS | PROCESSORS[name] | given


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
