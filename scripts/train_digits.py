"""Trains the bundled demo model: `python scripts/train_digits.py`.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository): 8 by 8 images, with pixels from 0 to 16.
"""

from pathlib import Path

import numpy as np
from onnx import helper
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

DEMO = Path(__file__).parent.parent / "service" / "demo"


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(pixels.astype(np.float32), labels, random_state=0)
    classifier = MLPClassifier((64,), alpha=0.1, max_iter=500, random_state=0).fit(train, train_labels)
    accuracy = classifier.score(test, test_labels)
    model = to_onnx(classifier, train[:1], name="digits", options={"zipmap": False}, target_opset=17)
    model.doc_string = "Reads a digit from an 8 by 8 image, given as 64 pixels from 0 to 16."
    helper.set_model_props(model, {"held_out_accuracy": f"{accuracy:.3f}"})
    (DEMO / "digits.onnx").write_bytes(model.SerializeToString())
    np.savez(DEMO / "digits.example.npz", X=test[:1])
    print(f"held-out accuracy {accuracy:.3f}; the example is a {test_labels[0]}")


if __name__ == "__main__":
    main()
