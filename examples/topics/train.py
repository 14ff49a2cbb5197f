"""Fits a classifier on the embeddings of a few sentences."""

from pathlib import Path

import skops.io
from sklearn.linear_model import LogisticRegression

from modelpool.runtime import load

SENTENCES = {
    "sport": ["She scored twice in the final.", "The coach resigned after the defeat.", "He won the race by a second."],
    "money": ["Shares fell after the report.", "The bank raised its interest rate.", "Profits doubled last quarter."],
    "food": ["Simmer the onions in butter.", "The bread needs an hour to rise.", "This soup could use more salt."],
}

with load("hf://Xenova/all-MiniLM-L6-v2") as minilm:
    vectors = minilm.predictor().run({"text": [text for texts in SENTENCES.values() for text in texts]})["embedding"]
labels = [topic for topic, texts in SENTENCES.items() for _ in texts]
skops.io.dump(LogisticRegression().fit(vectors, labels), Path(__file__).parent / "models/classifier.skops")
