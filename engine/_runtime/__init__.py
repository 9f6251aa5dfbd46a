"""The engine, its requests' lifetimes, health and metrics. The event loop."""
