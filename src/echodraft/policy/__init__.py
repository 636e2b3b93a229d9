"""How many draft tokens to verify. Nothing here touches an engine, a device or a clock."""
