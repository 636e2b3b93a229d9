"""The check at start-up that steps with drafts give what plain decode steps give.

`check.run` writes the requests and judges the logits, and knows no engine. Each adapter gives it a
`driver.Driver`, which runs a step on the loaded model, and then obeys the `verdict.Verdict`.
"""
