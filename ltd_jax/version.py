"""The package's version. Raise it whenever a default, a shipped config or a shipped tuned file is retuned."""

VERSION = "0.2.0"
