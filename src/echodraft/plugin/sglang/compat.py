"""What the adapter assumes of SGLang beside its imports, hooks and overrides.

`make contract` checks each name against every supported release, and shows how it has changed in a
new one. A name is here if it is private, or if we rely on what a public function's body does.
"""

NAMES: dict[str, tuple[str, ...]] = {}
