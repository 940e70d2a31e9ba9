"""Everything that needs a GPU, in one resumable command. docs/speed.md describes it."""
