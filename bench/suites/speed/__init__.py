"""The main benchmark, which compares Foveal with its peers and with the machine's limits."""
