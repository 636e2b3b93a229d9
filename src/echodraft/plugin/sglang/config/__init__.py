"""What a server may do, settled from its arguments and from its loaded model."""
