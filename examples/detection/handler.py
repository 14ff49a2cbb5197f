import io
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

SHORTEST, LONGEST = 800, 1333
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
LABELS = {}


def load(folder: Path) -> None:
    LABELS.update(json.loads((folder / "1/config.json").read_text())["id2label"])


def before(image: bytes, threshold: float = 0.9) -> dict:
    try:
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(image), formats=["JPEG", "PNG"])).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError("expected a whole JPEG or PNG image") from error
    scale = min(SHORTEST / min(picture.size), LONGEST / max(picture.size))
    resized = picture.resize([max(1, int(side * scale + 1e-6)) for side in picture.size], Image.Resampling.BILINEAR)
    pixels = (np.asarray(resized, np.float32) / 255 - MEAN) / DEVIATION
    return {"pixel_values": pixels.transpose(2, 0, 1)[None], "size": picture.size, "threshold": threshold}


def after(logits: np.ndarray, pred_boxes: np.ndarray, size: tuple, threshold: float) -> dict:
    odds = np.exp(logits[0] - logits[0].max(1, keepdims=True))
    scores = (odds / odds.sum(1, keepdims=True))[:, :-1]  # the last class means that nothing is there
    centres, halves = pred_boxes[0, :, :2], pred_boxes[0, :, 2:] / 2
    corners = np.hstack([centres - halves, centres + halves]) * np.tile(size, 2)
    found = scores.max(1) > threshold
    return {
        "objects": [
            {"label": LABELS[str(row.argmax())], "score": row.max(), "box": box}
            for row, box in zip(scores[found], corners[found], strict=True)
        ]
    }
