"""The forest's handler in LitServe."""

import litserve_app
from forest_handler import after, before


class Api(litserve_app.Api):
    def decode_request(self, request):
        return before(request["pixels"])

    def encode_response(self, output):
        return super().encode_response(after(output["probabilities"]))


if __name__ == "__main__":
    litserve_app.serve(Api)
