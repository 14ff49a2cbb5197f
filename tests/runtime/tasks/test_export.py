"""`modelpool export`, on a tiny classifier with random weights."""

import json

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient

from modelpool.runtime import load
from support.samples import TEXTS
from support.server import run_cli, serving
from support.tasks import WORDS


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        max_position_embeddings=40,
        id2label=dict(enumerate("xyz")),
        initializer_range=0.5,
        **sizes,
    )
    transformers.BertForSequenceClassification(config).save_pretrained(folder := tmp_path / "my modèl")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return folder


def test_an_exported_folder_serves_under_its_own_name(saved, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(saved)
    pairs = transformers.AutoTokenizer.from_pretrained(saved)(
        TEXTS, TEXTS[::-1], padding=True, truncation=True, max_length=40, return_tensors="pt"
    )
    expected, inputs = model(**pairs).logits.softmax(1).detach().numpy(), {"text": TEXTS, "text_pair": TEXTS[::-1]}
    done = run_cli("export", saved, "-o", tmp_path / "out/mood")
    assert (done.returncode, "step 3 of 3" in done.stderr) == (0, True), done.stderr
    with load(tmp_path / "out/mood") as program:
        np.testing.assert_allclose(program.predictor().run(inputs)["scores"], expected, atol=1e-5)
    with serving(tmp_path / "out/mood") as server:
        np.testing.assert_allclose(server.outputs("mood", inputs)["scores"], expected, atol=1e-5)
        labels = InferenceClient(f"{server.url}/models/mood").text_classification("a cat")
        assert (len(labels), labels[0].label) == (3, server.outputs("mood", "a cat")["label"][0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"auto_map": {"AutoModel": "mine.Model"}}, "own code, which is never run"),
        ({"architectures": ["BertForQuestionAnswering"]}, "weights that are not in the file"),
    ],
)
def test_a_refused_export_leaves_nothing(saved, tmp_path, change, cause):
    (saved / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (saved / "config.json").write_text(json.dumps(json.loads((saved / "config.json").read_text()) | change))
    done = run_cli("export", saved, "-o", tmp_path / "out")
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    assert list(tmp_path.iterdir()) == [saved]


def test_a_model_with_no_task_is_told_so_before_its_weights_are_fetched(tmp_path):
    done = run_cli("export", "hf://google-t5/t5-small", "-o", tmp_path / "out", env={"HF_HUB_CACHE": str(tmp_path)})
    assert (done.returncode, "T5ForConditionalGeneration" in done.stderr) == (1, True), done.stderr
    assert {path.suffix for path in tmp_path.glob("*/snapshots/*/*")} == {".json"}
