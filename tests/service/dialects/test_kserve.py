"""KServe's own clients."""

import asyncio

import numpy as np
import pytest
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

from support import models

PIXELS = np.random.default_rng(0).integers(0, 17, (3, 64)).astype(np.float32)


def ask(server, protocol, body):
    async def run():
        client = InferenceRESTClient(RESTConfig(protocol=protocol))
        assert await client.is_model_ready(server.url, "forest")
        if protocol == "v2":
            assert await client.is_server_live(server.url)
            assert await client.is_server_ready(server.url)
        answer = await client.infer(server.url, body, model_name="forest")
        await client.close()
        return answer

    return asyncio.run(run())


def test_v1(server):
    rows = ask(server, "v1", {"instances": PIXELS.tolist()})["predictions"]
    for name, expected in models.direct(models.forest(), {"X": PIXELS}).items():
        np.testing.assert_equal(np.array([row[name] for row in rows], expected.dtype), expected)


@pytest.mark.parametrize("binary", [False, True])
def test_v2(server, binary):
    pixels = InferInput("X", [3, 64], "FP32")
    pixels.set_data_from_numpy(PIXELS, binary_data=binary)
    answer = ask(server, "v2", InferRequest("forest", [pixels], parameters={"binary_data_output": binary}))
    got = {output.name: output.as_numpy() for output in answer.outputs}
    np.testing.assert_equal(got, models.direct(models.forest(), {"X": PIXELS}))


@pytest.mark.parametrize("binary", [False, True])
def test_grpc(server, binary):
    async def run():
        client = InferenceGRPCClient(server.grpc)
        assert (await client.is_server_ready(), await client.is_model_ready("forest")) == (True, True)
        (pixels := InferInput("X", [3, 64], "FP32")).set_data_from_numpy(PIXELS, binary_data=binary)
        answer = await client.infer(InferRequest("forest", [pixels]))
        await client.close()
        return {output.name: output.as_numpy() for output in answer.outputs}

    np.testing.assert_equal(asyncio.run(run()), models.direct(models.forest(), {"X": PIXELS}))
