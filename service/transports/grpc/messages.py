"""The protocol's message classes. They have a pool of their own, since tritonclient and KServe claim the same names."""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("inference.pb").read_bytes()).file:
    POOL.Add(_file)
SERVICE = POOL.FindServiceByName("inference.GRPCInferenceService")


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))


def parameters_of(message: Any) -> dict[str, Any]:
    return {
        name: getattr(one, one.WhichOneof("parameter_choice") or "bool_param")
        for name, one in message.parameters.items()
    }
