"""A model as its own library has loaded it, and the inputs that its export is checked on."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from modelpool.runtime.core.errors import LoadError, quote

NO_REMOTE_CODE = {"trust_remote_code": False, "local_files_only": True}
LONGEST_CHECKED = 512
_WORDS = "Stocks fell while a small café in Zürich served 12 cats, and nobody minded the rain at all.".split()  # noqa: SIM905
AWKWARD_TEXTS = ("A cat sat.", " Don't STOP;  北京 — naïve\n1,5 €! ", " ".join(_WORDS * 40))


@dataclass
class Network:
    """What becomes one graph."""

    module: Any
    call: Callable[..., Mapping[str, Any]]
    """From the inputs by name to the outputs by name."""
    outputs: list[str]
    samples: list[dict[str, Any]]
    """The first has several rows, since an export would fix an axis of size 1."""
    axes: dict[int, str]
    """The inputs' free axes."""


@dataclass
class Original:
    networks: Sequence[Network]
    """One, or a text's encoder and an image's."""
    record: dict[str, Any] = field(default_factory=dict)
    """What the task must know, and only the library could tell."""
    answers: Sequence[tuple[dict[str, Any], Any]] = ()
    """Rows for the task, each with what the library answers, to check every step from a text to a vector."""


def sample_texts(longest: int) -> Iterator[list[str]]:
    for counts in ([3, 17, 9], [0], [2], [longest], [70, 5, 31, 70, 1]):
        yield [" ".join((_WORDS * count)[count : 2 * count]) for count in counts]


def sample_images() -> Iterator[list[Image.Image]]:
    random = np.random.default_rng(0)
    for count, size in ((2, (300, 400)), (1, (500, 333)), (3, (240, 240))):
        yield [Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize(size) for _ in range(count)]


def as_png(image: Image.Image) -> bytes:
    image.save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def save_tokenizer(tokenizer: Any, target: Path) -> None:
    # Given no vocabulary, transformers makes one up, in which every word is unknown.
    if tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys():
        tokenizer.backend_tokenizer.save(str(target / "tokenizer.json"))


def load_weights(kind: Any, source: Path) -> tuple[Any, bool]:
    """The model, and whether its pooler's weights are missing from the file, so that the pooler must not be used."""
    config = kind.config_class.from_pretrained(source) if "TimmWrapper" in kind.__name__ else None
    if config and config.model_args:  # timm saves this there too, and transformers would then pass it twice
        config.model_args.pop("num_classes", None)
    model, report = kind.from_pretrained(
        source,
        config=config,
        use_safetensors=True,
        dtype="float32",
        attn_implementation="eager",
        output_loading_info=True,
        **NO_REMOTE_CODE,
    )
    # transformers fills what is missing with random numbers. These two are used only in training.
    missing = [key for key in report["missing_keys"] if not key.endswith(("num_batches_tracked", "masked_spec_embed"))]
    if needed := sorted(key for key in missing if not key.startswith("pooler.")):
        raise LoadError(f"{quote(type(model).__name__)} needs weights that are not in the file: {quote(needed)}")
    model.config.use_cache, model.config.return_dict = False, True
    return model.eval(), bool(missing)
