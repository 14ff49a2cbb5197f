"""How a model's files say that an image is prepared, with the defaults of transformers' processors and of timm."""

from typing import Any

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.sources.pretrained import CONFIG, IMAGE_CONFIG, PROCESSOR_CONFIG
from modelpool.runtime.tasks.config import TaskConfig, unsupported

_BILINEAR, _BICUBIC = 2, 3
_SQUARE = {"height": 224, "width": 224}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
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
    "Siglip": {"size": _SQUARE, "default_to_square": False, "resample": _BICUBIC, **_HALVES},
}
_DETR = {"size": {"shortest_edge": 800, "longest_edge": 1333}, "resample": _BILINEAR, **_IMAGENET}
DETECTORS: dict[str, dict[str, Any]] = dict.fromkeys(("Detr", "ConditionalDetr", "DeformableDetr", "Yolos"), _DETR)
DETECTORS["RTDetr"] = _DETR | {"size": {"height": 640, "width": 640}, "do_normalize": False}
_BY_MODEL_TYPE = {"swin": "ViT", "resnet": "ConvNext", "regnet": "ConvNext", "convnextv2": "ConvNext", "dinov2": "Bit"}
_BY_MODEL_TYPE |= {name.lower().replace("netv", "net_v"): name for name in PROCESSORS | DETECTORS}
_KNOWN_SWITCHES = {"do_resize", "do_rescale", "do_normalize", "do_center_crop", "do_convert_rgb"}
_TIMM_RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": _BILINEAR, "bicubic": _BICUBIC}


def read_image_config(config: TaskConfig) -> tuple[str, str, dict[str, Any]]:
    """The file, the processor's name and its settings. As in transformers, a null replaces the class's default."""
    if "pretrained_cfg" in config.model:
        return CONFIG, "timm", _timm_options(config.model["pretrained_cfg"])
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
    if name in DETECTORS:
        return file, name, _detector_options(name, given, file)
    if name not in PROCESSORS:
        raise unsupported("the image processor", stated, file)
    if others := [
        key
        for key, value in given.items()
        if key.startswith(("do_", "use_square")) and value and key not in _KNOWN_SWITCHES
    ]:
        raise unsupported("the step", others[0], file)
    return (
        file,
        name,
        _COMMON_DEFAULTS | {"default_to_square": "height" in PROCESSORS[name]["size"]} | PROCESSORS[name] | given,
    )


def _detector_options(name: str, given: dict[str, Any], file: str) -> dict[str, Any]:
    """These pad a batch to its largest image, which does nothing to an image that runs at its own size."""
    if given.get("pad_size"):
        raise unsupported("the step", "pad_size", file)
    options = _COMMON_DEFAULTS | DETECTORS[name] | given | {"do_center_crop": False}
    if isinstance(size := options["size"], int) and name != "RTDetr":
        options["size"] = {"shortest_edge": size, "longest_edge": given.get("max_size", 1333)}
    return options


def _timm_options(given: dict[str, Any]) -> dict[str, Any]:
    channels, height, width = given.get("input_size") or (3, 224, 224)
    mode, share = given.get("crop_mode") or "center", given.get("crop_pct") or 0.875
    if channels != 3 or mode == "border" or (mode != "squash" and height != width):
        raise unsupported("the preparation", {"input_size": [channels, height, width], "crop_mode": mode}, CONFIG)
    scaled = {"height": int(height / share), "width": int(width / share)}
    return _COMMON_DEFAULTS | {
        "size": scaled if mode == "squash" else {"shortest_edge": scaled["height"]},
        "resample": _TIMM_RESAMPLING[given.get("interpolation") or "bicubic"],
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "image_mean": given.get("mean") or _IMAGENET["image_mean"],
        "image_std": given.get("std") or _IMAGENET["image_std"],
    }
