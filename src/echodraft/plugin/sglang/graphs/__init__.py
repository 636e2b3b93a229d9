"""An attention backend and CUDA graphs for each kind of step."""
