"""The protocols that Foveal speaks. Each only translates to the public engine API."""
