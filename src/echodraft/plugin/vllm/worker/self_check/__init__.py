"""The steps that a worker runs on made-up requests, between vLLM's warm-up and the first request.

Start at `start.py`. It runs the engine-free check through `driver.py`, obeys the verdict, and
then has `warm_up.py` compile what vLLM's own warm-up leaves out.
"""
