"""The interface between a model's framework and training: `FlatModel`, over one `Adapter` per framework."""
