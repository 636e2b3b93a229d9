"""The real planner on simulated servers, under loads that make its costs hard to know."""
