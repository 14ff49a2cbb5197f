"""Every task, and where its `TaskDefinition` is. A module is imported only when its turn comes."""

from pkgutil import resolve_name

from modelpool.runtime.tasks.task import TaskDefinition

# A model gets the first task that recognises it, so the more specific goes first.
TASKS = {
    "text-generation": "modelpool.runtime.tasks.generation:TASK",
    "multimodal-embeddings": "modelpool.runtime.tasks.multimodal:TASK",
    "embeddings": "modelpool.runtime.tasks.embeddings:TEXT",
    "rerank": "modelpool.runtime.tasks.classification:RERANK",
    "zero-shot-classification": "modelpool.runtime.tasks.zero_shot:TASK",
    "token-classification": "modelpool.runtime.tasks.entities:TASK",
    "question-answering": "modelpool.runtime.tasks.answers:TASK",
    "object-detection": "modelpool.runtime.tasks.detection:TASK",
    "speech-to-text": "modelpool.runtime.tasks.speech:TASK",
    "text-classification": "modelpool.runtime.tasks.classification:TEXT",
    "image-classification": "modelpool.runtime.tasks.classification:IMAGE",
    "image-embeddings": "modelpool.runtime.tasks.embeddings:IMAGE",
}


def definition_of(name: str) -> TaskDefinition:
    definition: TaskDefinition = resolve_name(TASKS[name])
    return definition
