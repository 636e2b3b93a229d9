"""Stream request logs in the common formats, one record at a time."""
