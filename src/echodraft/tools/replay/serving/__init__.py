"""A model of a server under load: clients in a closed loop, and a step time from a roofline."""
