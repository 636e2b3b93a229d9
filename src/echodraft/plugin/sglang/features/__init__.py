"""What requests and operators get beside the drafts: sampling, predictions, streams, metrics."""
