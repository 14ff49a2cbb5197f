"""Measurements of real server processes on loopback. See docs/benchmarks.md."""

import os
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(BENTOML_DO_NOT_TRACK="true", DO_NOT_TRACK="1", OTEL_SDK_DISABLED="true")

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
BUILD = ROOT / "build" / "bench"
