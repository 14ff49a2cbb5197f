"""Exports models with torch. Only a worker process imports this."""

import os

from modelpool.runtime.library.torchvision_import import import_torchvision

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
import_torchvision()
