"""The drafter and its backends. Private: use the names that `echodraft` exports."""
