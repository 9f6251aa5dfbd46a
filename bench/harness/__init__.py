"""The code that the benchmarks and the tests share: servers, clients, inputs and reports."""
