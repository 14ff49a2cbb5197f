"""How fast the console draws and zooms a long trace: `python -m benchmarks.console`. It needs Debian's chromium."""

import shutil
import tempfile
from pathlib import Path
from statistics import median, quantiles

import onnx
from playwright.sync_api import sync_playwright

from benchmarks.process import HOST, modelpool

OPERATORS = 5000
DRAW = """async (id) => {
    const frame = () => new Promise(requestAnimationFrame);
    const started = performance.now();
    location.hash = `#/traces/${id}`;
    while (!(document.querySelector("canvas")?.width > 300)) await frame();
    await frame();
    const drawn = performance.now() - started;
    const frames = [];
    for (let step = 0, last = await frame(); step < 120; step++) {
        const wheel = new WheelEvent("wheel", { deltaY: step < 60 ? -30 : 30, clientX: 600 });
        document.querySelector("canvas").dispatchEvent(wheel);
        frames.push(-last + (last = await frame()));
    }
    return [drawn, frames];
}"""


def main() -> None:
    steps = " ".join(f"v{index + 1} = {('Sin', 'Cos')[index % 2]}(v{index})" for index in range(OPERATORS))
    text = f'<ir_version: 10, opset_import: ["": 21]> g (float[64] v0) => (float[64] v{OPERATORS}) {{ {steps} }}'
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        onnx.save(onnx.parser.parse_model(text), Path(folder, "long.onnx"))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        with modelpool(folder) as server:
            trace_id = server.json("/predict?trace=true", (server.answer("/models/long/example"), {}))["trace_id"]
            runs = []
            for _ in range(5):
                page.goto(f"http://{HOST}:{server.port}/", wait_until="networkidle")
                runs.append(page.evaluate(DRAW, trace_id))
    frames = [time for _, times in runs for time in times]
    print(f"{OPERATORS} operators are fetched and drawn in {median(drawn for drawn, _ in runs):.0f} ms")
    print(f"a frame while zooming takes {median(frames):.1f} ms, and {quantiles(frames, n=100)[98]:.1f} ms at p99")


if __name__ == "__main__":
    main()
