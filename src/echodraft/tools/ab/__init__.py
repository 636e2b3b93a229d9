"""Run the same requests on several servers, and compare their speed and their output."""
