"""Read logs of requests as people have them, one record at a time."""
