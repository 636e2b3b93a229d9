"""The drafter and the cost model around it. Private: use the names that `echodraft` exports."""
