"""Where a worker gets its drafts, and the plan for each step."""
