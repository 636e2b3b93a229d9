"""Choose how much of each draft a step verifies. No choice can change the output.

A server has one of three trimmers: `Untrimmed`, `LocalTrimmer` or `PipelineTrimmer`. All
tensor-parallel ranks make the same calls, and follow the plans of the first.
"""
