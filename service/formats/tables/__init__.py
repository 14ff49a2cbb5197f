"""Tables in and out: columns are matched by name, and the model's types decide how a cell is read."""
