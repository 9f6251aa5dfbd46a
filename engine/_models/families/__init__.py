"""The model families, one to a file, and the interfaces that they implement."""
