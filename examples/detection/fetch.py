"""Saves facebook/detr-resnet-50 in a folder, with transformers' own ResNet in place of timm's: `fetch.py FOLDER`.

The weights are the same, under other names. timm would need torchvision, which the export doesn't.
"""

import json
import re
import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

NAMES = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
    r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
    r"model\.layer(\d)": lambda found: f"model.encoder.stages.{int(found[1]) - 1}.layers",
}


def renamed(name: str) -> str:
    for old, new in NAMES.items() if "backbone" in name else ():
        name = re.sub(old, new, name)
    return name


source = Path(snapshot_download("facebook/detr-resnet-50", allow_patterns=["*.json", "model.safetensors"]))
(target := Path(sys.argv[1])).mkdir(exist_ok=True)
weights = {renamed(name): array for name, array in load_file(source / "model.safetensors").items()}
save_file(weights, target / "model.safetensors", {"format": "pt"})
backbone = {"backbone": None, "backbone_config": {"model_type": "resnet", "out_indices": [1, 2, 3, 4]}}
(target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | backbone))
shutil.copyfile(source / "preprocessor_config.json", target / "preprocessor_config.json")
