"""Decides a model's task from its files."""

from collections.abc import Callable
from pathlib import Path

from modelpool.runtime.core.errors import LoadError, ModelpoolError, quote
from modelpool.runtime.core.settings import TaskSettings
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.sources.pretrained import (
    CHAT_TEMPLATE,
    CONFIG,
    MODULES,
    SENTENCE_MODEL_CONFIG,
    TOKENIZER_CONFIG,
)
from modelpool.runtime.tasks.config import DEFAULT, TaskConfig, needs_chat_template, unsupported
from modelpool.runtime.tasks.outputs import POOLINGS, Classifier, Embedder, Scorer
from modelpool.runtime.tasks.task import Back, Front, Task
from modelpool.runtime.tasks.text import IDS, Tokeniser

_INPUTS = {"embeddings": ("text",), "rerank": ("query", "text"), "text-classification": ("text", "text_pair")}
_POOLING_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid"}
_BY_PROBLEM = {"regression": "none", "multi_label_classification": "sigmoid"}
_TOKEN_VECTORS = ("last_hidden_state", "token_embeddings")


def find_task(
    folder: Path | None, settings: TaskSettings, forward: MethodSpec, run: Callable[[Values], Values]
) -> Task | str | None:
    """A task that has run once, or why the one that the folder describes can't, or None if it describes none.

    `run` calls the model's method `forward`. It raises only if the settings ask for a task.
    """
    try:
        if folder is None:
            if settings.asks_for_a_task():
                raise LoadError(f"there is no {CONFIG} beside the model")
            return None
        facts = TaskConfig(folder, settings)
        if not (facts.config.keys() & {"architectures", "model_type"} or settings.asks_for_a_task()):
            return None  # some other program's config.json
        return _assemble(facts, forward, run)
    except ModelpoolError as error:
        refusal = str(error)
    except (TypeError, ValueError, KeyError, AttributeError, IndexError) as error:
        refusal = f"the files beside it are not as transformers writes them: {error!r}"
    if settings.asks_for_a_task():
        raise LoadError(f"its settings describe a task, but {refusal}")
    return refusal


def _assemble(facts: TaskConfig, forward: MethodSpec, run: Callable[[Values], Values]) -> Task:
    name = _task_name(facts, IDS in forward.inputs_by_name)
    _refuse_other_preparation(facts, name)
    front: Front
    back: Back
    if name in _INPUTS:
        front = Tokeniser(facts, forward, _INPUTS[name])
        inputs = tuple(TensorSpec(one, "string", (-1,), optional=one == "text_pair") for one in _INPUTS[name])
    else:
        from modelpool.runtime.tasks.images import ImageProcessor

        front, inputs = ImageProcessor(facts, forward), (TensorSpec("image", "bytes", (-1,)),)
    if name.endswith("embeddings"):
        method, (output, back) = "embed", _embedder(facts, forward, front)
    else:
        method, output = "rerank" if name == "rerank" else "classify", _output(forward, ("logits",))
        back = Scorer(_activation(facts, True)) if name == "rerank" else Classifier(_activation(facts), _labels(facts))
    prepared = front(front.example(), {"truncate": True})
    answer = back(run({spec.name: prepared[spec.name] for spec in forward.required_inputs})[output], {})
    if any(len(value) != 1 or value.ndim > 2 for value in answer.values()):
        raise LoadError(f"the graph's output {quote(output)} doesn't have the shape that {name} needs")
    classes = tuple(back.labels) if isinstance(back, Classifier) else None
    outputs = tuple(
        TensorSpec(
            key,
            "string" if value.dtype.hasobject else "float32",
            (-1, *value.shape[1:]),
            classes=classes if key == "scores" else None,
        )
        for key, value in answer.items()
    )
    return Task(name, MethodSpec(method, inputs, outputs), front, forward, output, back, facts.decided)


def _refuse_other_preparation(facts: TaskConfig, task: str) -> None:
    """With modules.json, its own config says whether sentence-transformers uses a template. Without, it always does."""
    facts.sentence_config()
    if task in ("embeddings", "rerank") and not facts.modules():
        if (facts.folder / CHAT_TEMPLATE).is_file():
            raise needs_chat_template(CHAT_TEMPLATE)
        if facts.file(TOKENIZER_CONFIG).get("chat_template") is not None:
            raise needs_chat_template(TOKENIZER_CONFIG)


def _architecture(facts: TaskConfig) -> str:
    return str((facts.config.get("architectures") or [""])[0])


def _task_name(facts: TaskConfig, takes_text: bool) -> str:
    architecture, found = _architecture(facts), None
    if architecture.endswith("ForSequenceClassification"):
        found = "rerank" if len(_label_names(facts)) == 1 else "text-classification"
    elif "ForImageClassification" in architecture:
        found = "image-classification"
    elif architecture.endswith("Model") and "Head" not in architecture:
        found = "embeddings" if takes_text else "image-embeddings"
    pooled = "embeddings" if "Pooling" in facts.modules() else None
    if name := facts.decide("task", (pooled, MODULES), (found, CONFIG)):
        return str(name)
    raise LoadError(f"the architecture {quote(architecture)} in {CONFIG} has no task that is supported")


def _embedder(facts: TaskConfig, forward: MethodSpec, front: Front) -> tuple[str, Embedder]:
    modules, stated = facts.modules(), None
    file = f"{modules.get('Pooling')}/{CONFIG}"
    if "Pooling" in modules and facts.settings.pooling is None:
        config = facts.file(file)
        flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if key[:13] == "pooling_mode_" and on]
        modes = config.get("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags]
        if not config:
            raise LoadError(f"modules.json names {file}, which is missing")
        if (stated := modes if isinstance(modes, str) else "+".join(modes)) not in POOLINGS:
            raise unsupported("the pooling", stated, file)
        if not config.get("include_prompt", True) and isinstance(front, Tokeniser) and front.has_prompts:
            raise unsupported("leaving the prompt out of the pooling,", "include_prompt", file)
    for_images = "pooler" if "pooler_output" in forward.outputs_by_name else "cls"
    is_causal = _architecture(facts).endswith("ForCausalLM") and facts.config.get("is_causal", True)
    for_texts = "lasttoken" if is_causal else "mean"
    pooling = facts.decide(
        "pooling", (stated, file), (for_texts if isinstance(front, Tokeniser) else for_images, DEFAULT)
    )
    normalize = facts.decide("normalize", ("Normalize" in modules if modules else None, MODULES), (False, DEFAULT))
    dimensions = facts.decide("dimensions", (facts.sentence_model_config().get("truncate_dim"), SENTENCE_MODEL_CONFIG))
    output = _output(forward, ("pooler_output",) if pooling == "pooler" else _TOKEN_VECTORS)
    if pooling != "pooler" and len(forward.output(output).shape or "any") != 3:
        raise LoadError(f"the graph's output {quote(output)} doesn't have a vector for each token")
    return output, Embedder(pooling, normalize, dimensions)


def _output(forward: MethodSpec, names: tuple[str, ...]) -> str:
    """An only output may have any name, unless the name says that it is something else."""
    given = forward.output_names
    if name := next((name for name in names if name in given), None):
        return name
    if len(given) == 1 and given[0] not in ("logits", "pooler_output", *_TOKEN_VECTORS):
        return given[0]
    raise LoadError(f"the graph has no output named {quote(names[0])}, only {quote(given)}")


def _activation(facts: TaskConfig, reranks: bool = False) -> str:
    config, stated = facts.config, []
    if reranks:
        stated = [
            (facts.sentence_model_config().get("activation_fn"), SENTENCE_MODEL_CONFIG),
            ((config.get("sentence_transformers") or {}).get("activation_fn"), CONFIG),
            (config.get("sbert_ce_default_activation_function"), CONFIG),
        ]
    for name, file in stated:
        if name:
            if (activation := _ACTIVATIONS.get(name.rpartition(".")[2])) is None or not name.startswith("torch."):
                raise unsupported("the activation", name, file)
            return str(facts.decide("activation", (activation, file)))
    by_problem = None if reranks else _BY_PROBLEM.get(config.get("problem_type") or "")
    by_count = "sigmoid" if len(_label_names(facts)) == 1 else "softmax"
    return str(facts.decide("activation", (by_problem, CONFIG), (by_count, CONFIG)))


def _labels(facts: TaskConfig) -> list[str]:
    labels = _label_names(facts)
    facts.decide("labels", (len(labels), CONFIG))
    return labels


def _label_names(facts: TaskConfig) -> list[str]:
    if not (named := facts.config.get("id2label")):
        return [f"LABEL_{number}" for number in range(facts.config.get("num_labels", 2))]
    return [str(named[str(number)]) for number in range(len(named))]
