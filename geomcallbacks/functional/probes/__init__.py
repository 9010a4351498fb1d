"""What can be read from a representation: linear probes and nearest neighbours."""
