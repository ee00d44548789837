"""Tool-call and reasoning parsers, for each family of chat templates."""
