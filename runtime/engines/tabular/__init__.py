"""scikit-learn, XGBoost and LightGBM: engines whose inputs are a table's columns."""
