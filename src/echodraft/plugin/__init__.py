"""The engine plugins. Importing a plugin's package loads no engine."""
