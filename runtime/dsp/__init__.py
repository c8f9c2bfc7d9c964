"""Signal processing around the network: arrays in, arrays out."""
