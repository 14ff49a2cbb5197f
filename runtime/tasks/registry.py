"""Every task, and where its `TaskDefinition` is. A module is imported only when its turn comes."""

from pkgutil import resolve_name

from modelpool.runtime.tasks.task import TaskDefinition

# A model gets the first task that recognises it, so the more specific goes first.
TASKS = {
    "embeddings": "modelpool.runtime.tasks.embeddings:TEXT",
    "rerank": "modelpool.runtime.tasks.classification:RERANK",
    "text-classification": "modelpool.runtime.tasks.classification:TEXT",
    "image-classification": "modelpool.runtime.tasks.classification:IMAGE",
    "image-embeddings": "modelpool.runtime.tasks.embeddings:IMAGE",
}


def definition_of(name: str) -> TaskDefinition:
    definition: TaskDefinition = resolve_name(TASKS[name])
    return definition
