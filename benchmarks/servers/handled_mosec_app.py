"""The forest's handler in mosec, with the model batched between the functions."""

from common import BATCH, WORKERS
from forest_handler import after, before
from mosec import Server
from mosec_app import Json


class Handled(Json):
    def forward(self, data):
        return [after(one["probabilities"]) for one in self.model.run_many([before(item["pixels"]) for item in data])]


if __name__ == "__main__":
    server = Server()
    server.append_worker(Handled, num=WORKERS, max_batch_size=BATCH, max_wait_time=1)
    server.run()
