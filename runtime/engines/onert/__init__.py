"""circle and TFLite models, on onert."""
